"""Commands that move about in the full-screen view."""

from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Operand
from graphdbg.commands.state.context import Context, Screen, Stop
from graphdbg.model.errors import GraphdbgError
from graphdbg.store.settings import parse_switch
from graphdbg.text.page import Link, Page

SHORTCUTS = {
    "/REGEX": "Full screen: mark the matches and go to the first. / alone goes to the next.",
    "@[I, J]": "Full screen: go to that element of the printed tensor.",
}
_MENU: list[tuple[str, Link, bool]] = [
    ("help", ("help",), False),
    ("list_tensors", ("lt",), False),
    ("node_info", ("ni", "-a", "-d", "-t"), True),
    ("print_tensor", ("pt",), True),
    ("list_inputs", ("li", "-c", "-r"), True),
    ("list_outputs", ("lo", "-c", "-r"), True),
    ("run_info", ("ri",), False),
    ("why", ("why",), False),
]


def menu(context: Context, subject: str | None) -> list[tuple[str, Link | None]]:
    """Labels with their links. An item that needs a node has none while no node is in view."""
    if context.stop is Stop.BOARD:
        return [(name, (name,)) for name in ("help", "tags", "graph")]
    items: list[tuple[str, Link | None]] = []
    for label, words, needs_subject in _MENU:
        if needs_subject:
            items.append((label, (*words, "--", subject) if subject else None))
        else:
            items.append(
                (label, words if context.current or label in ("help", "run_info") else None)
            )
    return items


def _screen(context: Context, what: str) -> Screen:
    if context.screen is None:
        raise GraphdbgError(f"{what} works only in the full-screen UI.")
    return context.screen


def shortcut(context: Context, text: str) -> Page:
    """Carries out a line that starts with / or @."""
    if text.startswith("/"):
        _screen(context, "Searching").search(syntax.pattern(text[1:]) if text[1:] else None)
        return Page()
    index = [item for item in syntax.parse_index(text[1:]) if isinstance(item, int)]
    if not index or len(index) != len(syntax.parse_index(text[1:])):
        raise GraphdbgError("Give an element's index, as in @[3, 7].")
    _screen(context, "@").go_to(index)
    return Page()


def _walk(context: Context, steps: int) -> Page:
    _screen(context, "Going back and forth").walk(steps)
    return Page()


def _mouse(context: Context, arguments: Arguments) -> Page:
    _screen(context, "The mouse").set_mouse(arguments.state)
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
