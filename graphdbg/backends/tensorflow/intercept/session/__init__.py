"""Calls on a TensorFlow 1 session, made with a few more fetches."""
