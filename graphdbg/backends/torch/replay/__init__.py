"""Repeats a step op by op from its call log, and holds the result against the real step."""
