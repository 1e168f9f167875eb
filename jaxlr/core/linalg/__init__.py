"""Factorizations and iterative solvers for symmetric linear systems."""
