"""Tab completion: first what kind of thing belongs at the cursor, then which ones match."""

from collections.abc import Iterable, Sequence

from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Command, command_names, find_command
from graphdbg.commands.state.context import Context, tensor_names
from graphdbg.model.errors import GraphdbgError


def complete(
    commands: Sequence[Command], context: Context, before_cursor: str
) -> tuple[int, list[str]]:
    """Where the word at the cursor starts, and what could take its place."""
    if before_cursor.count("`") % 2:
        start = before_cursor.rindex("`") + 1
        names = (name for name in tensor_names(context) if "`" not in name)  # it would become code
        return start, [f"{name}`" for name in _matching(before_cursor[start:], names)]
    words = syntax.split(before_cursor, lenient=True)
    if not words or words[-1].end < len(before_cursor):
        words.append(syntax.Word("", len(before_cursor), len(before_cursor)))
    *earlier, current = words
    try:
        candidates = _candidates(commands, context, [word.text for word in earlier], current.text)
    except GraphdbgError:
        candidates = ()
    return current.start, list(map(syntax.quoted, _matching(current.text, candidates)))


def _candidates(
    commands: Sequence[Command], context: Context, earlier: list[str], current: str
) -> Iterable[str]:
    if not earlier:
        return command_names(commands)
    command = find_command(commands, earlier[0])
    operands = 0
    remaining = iter(earlier[1:])
    for word in remaining:
        flag = command.flag(word)
        if flag and flag.value and next(remaining, None) is None:
            return flag.candidates(context) if flag.candidates else flag.choices
        operands += not word.startswith("-")
    if current.startswith("-") or not command.operands:
        return [spelling for flag in command.flags for spelling in flag.spellings]
    operand = command.operands[min(operands, len(command.operands) - 1)]
    has_room = operands < len(command.operands) or operand.count == "+"
    return operand.candidates(context) if operand.candidates and has_room else ()


def _matching(typed: str, candidates: Iterable[str]) -> list[str]:
    """Those that start with the text, or if none does, those that hold it anywhere."""
    names = [name for name in dict.fromkeys(candidates) if name.isprintable()]
    wanted = typed.casefold()
    starting = [name for name in names if name.startswith(typed)]
    return sorted(starting or [name for name in names if wanted in name.casefold()])
