"""Repeats a call on the twin: a second session of the same model, which gives every value."""
