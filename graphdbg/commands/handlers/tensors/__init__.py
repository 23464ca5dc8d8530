"""The commands that list and print tensors."""
