"""The pure layer: JAX arrays in and out, no global state, failure as a status."""
