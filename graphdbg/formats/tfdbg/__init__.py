"""Reads the dump folders that TensorFlow's own tfdbg writes."""
