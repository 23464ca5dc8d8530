"""Commands that move about in the full-screen view."""

from graphdbg.commands.shell.command import Arguments, Command, Operand
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.settings import parse_switch
from graphdbg.text.page import Page


def _walk(context: Context, steps: int) -> Page:
    context.display.screen_for("Going back and forth").walk(steps)
    return Page()


def _mouse(context: Context, arguments: Arguments) -> Page:
    context.display.screen_for("The mouse").set_mouse(arguments.state)
    return Page()


PREV = Command("prev", "Full screen: go back one screen.", lambda context, _: _walk(context, -1))
NEXT = Command("next", "Full screen: go forward again.", lambda context, _: _walk(context, 1))
MOUSE = Command(
    "mouse m",
    "Full screen: take the mouse, or leave it to the terminal for selecting text.",
    _mouse,
    [
        Operand(
            "state",
            "on or off; without it, shows which.",
            "?",
            parse_switch,
            lambda _: ["on", "off"],
        )
    ],
)
