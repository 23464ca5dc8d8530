"""Turns a jaxpr into instructions, and those into a graph with names, stacks and gradients.

`outline.py` is the way in. The compiled checks and the replay both work from its instructions.
"""
