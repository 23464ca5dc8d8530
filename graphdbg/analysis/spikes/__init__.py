"""Divergence without a NaN: noticing a leap of the loss or the gradient norm, and explaining it."""
