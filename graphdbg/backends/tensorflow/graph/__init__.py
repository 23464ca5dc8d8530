"""Reads a TensorFlow graph into instructions, and describes those as the nodes of a run."""
