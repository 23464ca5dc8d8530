"""Calls of a traced function, made through a copy that has a few more results."""
