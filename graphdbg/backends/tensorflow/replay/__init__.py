"""Repeats a call op by op with eager kernels, on copies of the variables, and makes its run."""
