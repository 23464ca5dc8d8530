"""What a command is. Parsing, help, completion and the manual all come from this description."""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from graphdbg.commands.state.context import Context
from graphdbg.commands.state.resume import Resume
from graphdbg.model.errors import GraphdbgError, unknown_name
from graphdbg.text.page import Link, Page

_STEPPER = frozenset(
    [
        "invoke_stepper", "s", "list_sorted_nodes", "lsn", "step", "st", "cont", "ct", "c",
        "inject_value", "override_value", "override",
    ]
)  # fmt: skip
Arguments = argparse.Namespace
Candidates = Callable[[Context], Iterable[str]]


@dataclass(frozen=True)
class Flag:
    """A switch, or with `value` an option. The last name is the attribute's."""

    names: str
    help: str
    value: str = ""
    convert: Callable[[str], Any] = str
    default: Any = None
    choices: Sequence[str] = ()
    candidates: Candidates | None = None

    @property
    def spellings(self) -> list[str]:
        return self.names.split()

    @property
    def attribute(self) -> str:
        return self.spellings[-1].lstrip("-")


@dataclass(frozen=True)
class Operand:
    name: str
    help: str
    count: str | None = None
    """As argparse's `nargs`: ? or +."""
    convert: Callable[[str], Any] = str
    candidates: Candidates | None = None
    free_text: bool = False
    """Takes every remaining word that is not one of the command's flags."""

    @property
    def usage(self) -> str:
        name = self.name.upper()
        return {"?": f"[{name}]", "+": f"{name}..."}.get(self.count or "", name)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GraphdbgError(f"{self.prog}: {message}. `help {self.prog}` shows how to use it.")


@dataclass(frozen=True)
class Command:
    names: str
    """The full name, then the aliases."""
    summary: str
    handler: Callable[[Context, Arguments], Page | Resume]
    operands: Sequence[Operand] = ()
    flags: Sequence[Flag] = ()
    examples: Sequence[str] = ()
    details: str = ""
    after_a_profile: Mapping[str, str] = field(default_factory=dict)
    """The short flags that stand for other ones on a timed run, as they do in tfdbg."""

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def aliases(self) -> list[str]:
        return self.names.split()[1:]

    @property
    def usage(self) -> str:
        words = [self.name, *(operand.usage for operand in self.operands)]
        return " ".join([*words, "[FLAGS]"] if self.flags else words)

    def flag(self, spelling: str) -> Flag | None:
        return next((flag for flag in self.flags if spelling in flag.spellings), None)

    def words(self, arguments: Arguments, **changes: Any) -> Link:
        """The command that has these flags, with some changed."""
        words = [self.names.split()[-1]]
        for flag in self.flags:
            value = changes.get(flag.attribute, getattr(arguments, flag.attribute))
            if value and value != flag.default:
                text = getattr(value, "pattern", getattr(value, "text", value))
                words += [flag.spellings[0], str(text)] if flag.value else [flag.spellings[0]]
        return tuple(words)

    def sorted_by(self, key: str, arguments: Arguments) -> Link:
        """The same listing, sorted by a column: the other way round if it already is."""
        again = arguments.sort_by == key and not arguments.reverse
        return self.words(arguments, sort_by=key, reverse=again)

    def parse(self, words: Sequence[str]) -> Arguments:
        flags: list[str] = []
        operands: list[str] = []
        free_text = any(operand.free_text for operand in self.operands)
        remaining = iter(words)
        for word in remaining:
            flag = self.flag(word)
            if word == "--":
                operands += remaining
            elif flag and flag.value and (value := next(remaining, None)) is not None:
                # Joined, so that a value may start with a minus sign.
                flags.append(f"{flag.spellings[-1]}={value}")
            elif flag or (word.startswith("-") and not free_text and not word[1:].isdigit()):
                flags.append(word)
            else:
                operands.append(word)
        if free_text and len(operands) > (last := len(self.operands) - 1):
            operands[last:] = [" ".join(operands[last:])]
        if operands and not self.operands:
            self._parser.error(f"it takes no {operands[0]!r}")
        return self._parser.parse_args([*flags, "--", *operands] if operands else flags)

    @cached_property
    def _parser(self) -> _Parser:
        parser = _Parser(prog=self.name, add_help=False)
        for operand in self.operands:
            settings: dict[str, Any] = {"nargs": operand.count, "metavar": operand.name.upper()}
            parser.add_argument(operand.name, type=operand.convert, **settings)
        for flag in self.flags:
            settings = {"dest": flag.attribute, "action": "store_true"}
            if flag.value:
                settings.update(action="store", type=flag.convert, default=flag.default)
                settings.update(choices=flag.choices or None, metavar=flag.value)
            parser.add_argument(*flag.spellings, **settings)
        return parser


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
