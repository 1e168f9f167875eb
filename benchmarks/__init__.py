"""Timings of jaxlr and of peer libraries. Run `python -m benchmarks`."""
