"""Explains the finite value that broke an op: how it became zero, negative or huge."""
