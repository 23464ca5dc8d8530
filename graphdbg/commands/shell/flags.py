"""The kinds of flag and operand that several commands have."""

from collections.abc import Iterable

from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Flag, Operand
from graphdbg.commands.state.context import filter_names, tensor_names
from graphdbg.model.errors import GraphdbgError


def tensor_operand(help: str, count: str | None = None) -> Operand:
    return Operand("tensor", help, count, candidates=tensor_names)


def number_flag(names: str, help: str, value: str = "N", default: int | None = None) -> Flag:
    return Flag(names, help, value, syntax.whole_number, default)


def choice_flag(names: str, help: str, value: str, choices: Iterable[str], default: str) -> Flag:
    return Flag(names, help, value, default=default, choices=list(choices))


def pattern_flag(names: str, help: str) -> Flag:
    return Flag(names, help, "REGEX", syntax.pattern)


def filter_flag(names: str, help: str) -> Flag:
    return Flag(names, help, "FILTER", candidates=filter_names)


def sorting_flags(keys: Iterable[str], default: str) -> list[Flag]:
    return [
        choice_flag("-s --sort_by", "The column to sort by.", "KEY", keys, default),
        Flag("-r --reverse", "Sort the other way round."),
    ]


NODE_NAME = pattern_flag("-n --node_name_filter", "Only nodes whose name matches.")
OP_TYPE = pattern_flag("-t --op_type_filter", "Only ops whose type matches.")
EXCLUDE = pattern_flag("-fenn --filter_exclude_node_names", "Nodes that the filter passes over.")


def check_exclusion(filter_name: str | None, arguments: Arguments) -> None:
    if arguments.filter_exclude_node_names and not filter_name:
        raise GraphdbgError("-fenn narrows a filter, so it needs -f FILTER as well.")
