"""The storages of X, and reductions over their row blocks."""
