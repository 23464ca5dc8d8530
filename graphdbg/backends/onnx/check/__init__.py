"""The cheap look at a call: its results, and the tensors in which a fault could hide."""
