"""Reads the model as a graph, and turns the values that the twin gave into a run."""
