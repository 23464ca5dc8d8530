"""Commands about the prompt itself: `config`, `version`, `prev`, `next` and `mouse`."""

import platform

import numpy as np

from graphdbg._version import __version__
from graphdbg.commands.shell.command import Arguments, Command, Operand
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.settings import DEFAULTS, parse_switch
from graphdbg.model.errors import GraphdbgError, describe
from graphdbg.text.page import Line, Page, Span, line

_SWITCH = ("on", "off")


def _config(context: Context, arguments: Arguments) -> Page:
    settings = context.settings
    remarks = [settings.problem] if settings.problem else []
    if arguments.action == "set" and arguments.value is not None:
        try:
            settings.set(arguments.key, arguments.value)
            remarks = []
        except OSError as error:
            remarks = [f"This holds only until the program ends: {describe(error)}"]
        if arguments.key == "mouse_mode" and context.display.screen:
            context.display.screen.set_mouse(settings["mouse_mode"])
    elif arguments.action not in (None, "show") or arguments.key:
        raise GraphdbgError("Write `config show` or `config set KEY VALUE`.")
    lines: list[Line] = [line(f"{key}: ", Span(str(settings[key]), "strong")) for key in DEFAULTS]
    lines.append(line(Span(f"Kept in {settings.path}", "dim")))
    return Page(lines + [line(Span(remark, "warning")) for remark in remarks])


def _version(context: Context, arguments: Arguments) -> Page:
    versions = {
        "graphdbg": __version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        **context.frameworks,
    }
    return Page([line(f"{name} {version}") for name, version in versions.items()])


def _walk(context: Context, steps: int) -> Page:
    context.display.screen_for("Going back and forth").walk(steps)
    return Page()


def _mouse(context: Context, arguments: Arguments) -> Page:
    context.display.screen_for("The mouse").set_mouse(arguments.state)
    return Page()


CONFIG = Command(
    "config cfg",
    "Show or change the saved settings.",
    _config,
    [
        Operand("action", "show or set.", "?", candidates=lambda _: ["show", "set"]),
        Operand("key", f"{' or '.join(DEFAULTS)}.", "?", candidates=lambda _: DEFAULTS),
        Operand("value", "A number, or on or off.", "?"),
    ],
    examples=["config set graph_recursion_depth 50"],
)
VERSION = Command("version ver", "Show the versions of graphdbg and what it runs on.", _version)
PREV = Command("prev", "Full screen: go back one screen.", lambda context, _: _walk(context, -1))
NEXT = Command("next", "Full screen: go forward again.", lambda context, _: _walk(context, 1))
MOUSE = Command(
    "mouse m",
    "Full screen: take the mouse, or leave it to the terminal for selecting text.",
    _mouse,
    [Operand("state", "on or off; without it, shows which.", "?", parse_switch, lambda _: _SWITCH)],
)
