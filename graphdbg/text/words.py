"""Numbers, sizes and names as they are written throughout."""

from collections.abc import Sequence

from graphdbg.model.graph import scope_in_name
from graphdbg.model.history import LOSS
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import NonFinite
from graphdbg.text.page import Link, Span


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def and_more(count: int) -> str:
    """The end of a list from which so many were left out."""
    return f" and {count:,} more" if count > 0 else ""


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


def index_text(index: Sequence[object]) -> str:
    return f"[{', '.join(map(str, index))}]"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5 or unit == "GB":
            break
        size /= 1000
    return f"{size:.3g}{unit}"


def faults_text(counts: NonFinite) -> str:
    kinds = {"nan": counts.nan, "-inf": counts.negative_inf, "+inf": counts.positive_inf}
    return ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)


def command(text: str) -> Span:
    """A fixed command, as a link to itself."""
    return Span(text, "command", tuple(text.split()))


def node_link(name: str, label: str | None = None) -> Span:
    return Span(label or name, "name", ("ni", "--", name))


def print_link(run: Run, record: TensorRecord) -> Link:
    which = ("-n", str(record.iteration)) if is_repeated(run, record) else ()
    return ("pt", *which, "--", record.tensor_name)


def is_repeated(run: Run, record: TensorRecord) -> bool:
    return record.iteration > 0 or len(run.by_name[record.tensor_name]) > 1


def record_link(run: Run, record: TensorRecord) -> list[Span]:
    """A tensor's name, and after it whatever else tells it apart."""
    spans = [Span(record.tensor_name, "name", print_link(run, record))]
    aliases = run.graph.nodes[record.node_name].aliases[record.output_slot : record.output_slot + 1]
    if aliases and aliases[0] not in ("", record.node_name):
        spans.append(Span(f" = {aliases[0]}", "dim"))
    if is_repeated(run, record):
        spans.append(Span(f" (iteration {record.iteration})", "dim"))
    if record.variable:
        spans.append(Span(f" (new {record.variable})", "dim"))
    return spans


def type_text(record: TensorRecord) -> str:
    return record.dtype if record.shape is None else f"{record.dtype} {record.shape}"


def usual_name(run: Run, record: TensorRecord) -> str:
    """The loss goes by the program's name for it, and not by that of its last op."""
    aliases, name = run.graph.aliases, record.tensor_name
    if name not in (aliases.get(LOSS), aliases.get(run.loss or "", run.loss)):
        return name
    own = next((alias for alias, tensor in aliases.items() if tensor == name), None)
    node = run.graph.nodes[record.node_name]
    is_named = LOSS in scope_in_name(node) or not node.is_unnamed
    return own or (name if is_named or f"{LOSS}:0" in run.by_name else LOSS)
