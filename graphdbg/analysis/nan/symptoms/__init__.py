"""Finds the non-finite tensors that do harm. `finders.py` lists the ways in which they can."""
