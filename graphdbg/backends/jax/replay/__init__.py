"""Repeats a call op by op, from the arguments that were saved, and makes a `Run` of it."""
