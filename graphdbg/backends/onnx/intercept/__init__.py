"""Hears the calls on an InferenceSession, and makes each on the program's own session."""
