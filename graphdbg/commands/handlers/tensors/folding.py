"""Leaves out of a long listing the tensors that say little."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import GRADIENT_SUFFIX, Kind, node_of
from graphdbg.model.ops import Trait
from graphdbg.model.run import Run, TensorRecord

KINDS = ("views", "scalars", "iterations")


class Folded(NamedTuple):
    shown: Sequence[TensorRecord]
    counts: Mapping[str, int]
    """How many were left out, by kind."""
    others: Mapping[int, int]
    """For a record that stands for a loop's other iterations, by its place: their number."""


def checked_kinds(text: str) -> str:
    if text != "all" and not set(text.split(",")) <= set(KINDS):
        raise GraphdbgError(
            f"Cannot fold {text[:40]!r}. Name some of {','.join(KINDS)}, or say all."
        )
    return ",".join(KINDS) if text == "all" else text


def folded(
    run: Run,
    records: Sequence[TensorRecord],
    kinds: Collection[str],
    rank: Callable[[TensorRecord], Any] | None = None,
) -> Folded:
    """A loop's tensor keeps its iteration of the highest `rank`, or else its first faulty one."""
    counts: Counter[str] = Counter()
    faults, results = run.non_finite, set(run.fetches)
    listed = {record.order for record in records}
    shown = []
    for record in records:
        if record.tensor_name in results or record.node_name.endswith(GRADIENT_SUFFIX):
            shown.append(record)
        elif "scalars" in kinds and record.shape == () and record.order not in faults:
            counts["scalars"] += 1
        elif "views" in kinds and (base := _base_of(run, record)) and base.order in listed:
            counts["views"] += 1
        else:
            shown.append(record)
    others = {}
    if "iterations" in kinds:
        executions: dict[tuple[str, int], list[TensorRecord]] = {}
        repeats = run.graph.repeats
        for record in shown:
            first = repeats.get(record.node_name, [record.node_name])[0]
            executions.setdefault((first, record.output_slot), []).append(record)
        rank = rank or (lambda record: record.order in faults)
        chosen = [(max(each, key=rank), len(each) - 1) for each in executions.values()]
        others = {record.order: count for record, count in chosen if count}
        counts["iterations"] = sum(others.values())
        shown = sorted(record for record, _ in chosen)
    return Folded(shown, {kind: counts[kind] for kind in KINDS if counts[kind]}, others)


def _base_of(run: Run, record: TensorRecord) -> TensorRecord | None:
    """The tensor whose elements this one only shows again, reshaped, transposed or sliced."""
    nodes = run.graph.nodes
    node = nodes[record.node_name]
    if record.variable or not record.shape or not node.inputs or node.kind != Kind.OP:
        return None
    op = run.graph.meaning(node.name).op
    if op.name == "index":  # with computed indices it is a look-up, such as an embedding
        indices = [nodes.get(node_of(name)) for name in node.inputs[1:]]
        if not all(each and each.kind == Kind.CONSTANT for each in indices):
            return None
    elif not op.has(Trait.VIEW):
        return None
    base = run.inputs_of(record)[0]
    if base is None or base.missing or not base.shape or base.dtype != record.dtype:
        return None
    is_new_fault = record.order in run.non_finite and base.order not in run.non_finite
    return None if is_new_fault else base
