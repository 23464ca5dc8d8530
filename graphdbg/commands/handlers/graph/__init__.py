"""The commands that show the graph and its source."""
