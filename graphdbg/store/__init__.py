"""Writes and reads dumps. docs/dump-format.md describes the files."""
