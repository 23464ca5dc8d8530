"""Tells which sample of the batch an element belongs to, by following it back to the batch."""
