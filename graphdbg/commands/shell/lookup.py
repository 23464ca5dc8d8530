"""Finds a command by any of its names."""

from collections.abc import Sequence

from graphdbg.commands.shell.command import Command
from graphdbg.model.errors import GraphdbgError, unknown_name

_STEPPER = frozenset(
    [
        "invoke_stepper", "s", "list_sorted_nodes", "lsn", "step", "st", "cont", "ct", "c",
        "inject_value", "override_value", "override",
    ]
)  # fmt: skip


def command_names(commands: Sequence[Command]) -> list[str]:
    return [name for command in commands for name in command.names.split()]


def find_command(commands: Sequence[Command], name: str) -> Command:
    for command in commands:
        if name in command.names.split():
            return command
    if name in _STEPPER:
        raise GraphdbgError(
            "tfdbg's stepper is not offered. `run` captures every tensor of a run, and "
            "`inject TENSOR EXPRESSION` replays it with one replaced."
        )
    raise unknown_name("command", name, command_names(commands), "`help` lists them.")
