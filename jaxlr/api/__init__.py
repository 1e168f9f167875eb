"""The functions that users call outside JAX, and the models that they return."""
