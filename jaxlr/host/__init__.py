"""The host layer: it validates its input, returns NumPy float64, and raises on failure."""
