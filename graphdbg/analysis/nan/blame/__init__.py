"""Walks back from the symptoms, and decides which ops are to blame for them."""
