"""The state of each module of a model, in one run."""
