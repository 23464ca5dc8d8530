"""What a front end shows above the pages: the title and the menu."""

from graphdbg.commands.state.context import Context
from graphdbg.commands.state.stop import Reason
from graphdbg.text.page import Link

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
    if not context.source.has_runs:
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


def title(context: Context) -> str:
    if not context.source.has_runs:
        return "board"
    if not (context.current or context.stop.upcoming):
        return context.stop.reason.value
    call = context.call
    text = f"{context.stop.reason.value}: run #{call.number}"
    if context.stop.reason is Reason.HIT and context.stop.advance:
        return f"{text}: {context.stop.advance.filter_name}"
    if context.current and context.current.error:
        return f"{text}: {context.current.error.type}"
    more = f" and {len(call.fetches) - 2} more" if len(call.fetches) > 2 else ""
    return f"{text}: {', '.join(call.fetches[:2])}{more}"
