"""The call log: a step's top-level calls, each with the arguments and state that it began from."""
