"""Help pages, made from the commands' descriptions."""

import textwrap
from collections.abc import Iterable, Sequence

from graphdbg.commands.shell.command import Command, Flag
from graphdbg.text.page import Line, Page, Span, line, paragraph

_SIGNS = {
    "/REGEX": "Full screen: mark the matches and go to the first. / alone goes to the next.",
    "@[I, J]": "Full screen: go to that element of the printed tensor.",
    "COMMAND > FILE": "Also write the output to a file.",
}


def flag_usage(flag: Flag) -> str:
    return f"{', '.join(flag.spellings)} {flag.value}".strip()


def flag_help(flag: Flag) -> str:
    choices = f" One of {', '.join(flag.choices)}." if flag.choices else ""
    default = f" Default: {flag.default}." if flag.default is not None else ""
    return flag.help + choices + default


def _two_columns(rows: Iterable[tuple[Span, str]], indent: int, width: int) -> list[Line]:
    lines: list[Line] = []
    for term, text in rows:
        wrapped = textwrap.wrap(text, max(width - indent - 1, 30))
        gap = indent - 2 - len(term.text)
        lines.append(line("  ", term, " " * gap + wrapped.pop(0) if gap > 1 else ""))
        lines += [line(" " * indent + each) for each in wrapped]
    return lines


def command_help(command: Command, width: int) -> Page:
    also = Span(f"   (also {', '.join(command.aliases)})" if command.aliases else "", "dim")
    about = textwrap.fill(f"{command.summary} {command.details}", max(width - 1, 30))
    rows = [(Span(each.name.upper(), "strong"), each.help) for each in command.operands]
    rows += [(Span(flag_usage(flag), "strong"), flag_help(flag)) for flag in command.flags]
    lines: list[Line] = [line(Span(command.usage, "strong"), also), *paragraph(about)]
    if rows:
        lines += [[], *_two_columns(rows, 32, width)]
    if command.examples:
        lines += [[], line("Examples:"), *(line(f"  {each}") for each in command.examples)]
    return Page(lines)


def overview(commands: Sequence[Command], width: int) -> Page:
    rows = [
        (Span(", ".join(each.names.split()), "command", ("help", each.name)), each.summary)
        for each in commands
    ]
    rows += [(Span(text, "strong"), meaning) for text, meaning in _SIGNS.items()]
    footer = "`help COMMAND` gives the flags. A REGEX must match at the start of a name."
    return Page([*_two_columns(rows, 22, width), [], line(Span(footer, "dim"))])
