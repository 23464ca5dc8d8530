"""tfdbg's names."""
