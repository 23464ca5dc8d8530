"""The cheap look at a healthy step: which tensors must be finite, and whether they are."""
