"""Turns a trace into a Run: its nodes, their names and their stacks."""
