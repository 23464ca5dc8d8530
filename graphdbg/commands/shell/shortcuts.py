"""Lines that start with a sign in place of a command's name."""

from graphdbg.commands.shell import syntax
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import GraphdbgError
from graphdbg.text.page import Page

SHORTCUTS = {
    "/REGEX": "Full screen: mark the matches and go to the first. / alone goes to the next.",
    "@[I, J]": "Full screen: go to that element of the printed tensor.",
}


def shortcut(context: Context, text: str) -> Page:
    """Carries out a line that starts with / or @."""
    if text.startswith("/"):
        context.display.screen_for("Searching").search(
            syntax.pattern(text[1:]) if text[1:] else None
        )
        return Page()
    index = [item for item in syntax.parse_index(text[1:]) if isinstance(item, int)]
    if not index or len(index) != len(syntax.parse_index(text[1:])):
        raise GraphdbgError("Give an element's index, as in @[3, 7].")
    context.display.screen_for("@").go_to(index)
    return Page()
