"""The observer that stops at a prompt around runs."""
