"""The adapter for the built-in session."""
