"""Datasets in memory, in batches, or distributed over processes."""
