"""Devices, transfers, compilation and threads."""
