"""The shell commands. Each module has `add_arguments(parser)` and `run(arguments) -> status`."""
