"""Watching a whole process: from the attaching to its exit, and into its children."""
