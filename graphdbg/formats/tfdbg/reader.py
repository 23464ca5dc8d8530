"""One of tfdbg's run folders as a `Run`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from graphdbg.formats import careful, protos
from graphdbg.formats.tfdbg import events, files, summaries
from graphdbg.formats.tfdbg.events import Head
from graphdbg.formats.tfdbg.files import TensorFile
from graphdbg.formats.tfdbg.plumbing import Plumbing
from graphdbg.formats.tfdbg.summaries import TensorSummary
from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Graph, Node, Translation, node_of
from graphdbg.model.ordering import in_dependency_order, reachable
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, NonFinite, count_non_finite

DAMAGED = "its file cannot be read"

FRAMEWORK = "tensorflow"
_MOST_PROBLEMS = 10
_BEST_FIRST = (files.VALUE, files.NUMERIC_SUMMARY, files.NAN_COUNT)

Execution = tuple[str, int]
"""A tensor's name and an iteration."""


def read_run(root: Path, translation: Translation, folder: Path, number: int) -> Run:
    found = files.scan(folder)
    problems = found.problems
    raw: list[Node] = []
    for device, path in found.graphs:
        with _noting(problems), careful.reading(path):
            raw += protos.nodes_of(events.read_graph_def(root, path), device)
    fetches: list[str] = []
    for path in found.metadata:
        with _noting(problems):
            metadata = events.read_metadata(root, path)
            fetches += map(events.single_slashes, metadata.output_names + metadata.target_nodes)

    plumbing = Plumbing(raw, ((each.node, each.device) for each in found.tensors))
    nodes = plumbing.nodes()
    chosen = _executions(found.tensors, plumbing)
    stamp = files.run_stamp(folder)
    times = [each.timestamp for each in found.tensors[:1]] + ([stamp[0]] if stamp else [])
    started = min(times, default=0)
    records: list[TensorRecord] = []
    paths: list[Path] = []
    known: list[TensorSummary] = []
    for tensor, iteration in _ordered_executions(list(chosen), nodes):
        file = chosen[tensor, iteration]
        facts = _facts(root, file, problems)
        name, slot = protos.split_name(tensor)
        record = TensorRecord(len(records), name, slot, iteration, *facts.head)
        records.append(record._replace(microseconds=file.timestamp - started))
        paths.append(file.path)
        known.append(facts)

    def load(order: int) -> Array:
        return events.read_value(root, paths[order])

    fed = set(plumbing.feeds())
    feeds = (each for each in records if each.tensor_name in fed and not each.missing)
    return Run(
        Graph(_ordered_nodes(nodes), translation=translation),
        records,
        load,
        fetches=tuple(dict.fromkeys(fetches)),
        feeds=careful.LazyMapping({each.tensor_name: partial(load, each.order) for each in feeds}),
        notes=tuple(_notes(found)),
        number=number,
        started=started / 1e6,
        counted=_Counts(known, load),
        summaries={order: each.summary for order, each in enumerate(known) if each.summary},
    )


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except DumpError as error:
        problems.append(str(error))


def _executions(tensors: Sequence[TensorFile], plumbing: Plumbing) -> dict[Execution, TensorFile]:
    """For each execution, by time, the file that says the most about it."""
    watches: dict[str, dict[str, list[TensorFile]]] = {}
    for file in tensors:
        if file.debug_op in _BEST_FIRST and (shown := plumbing.shown(file.node, file.slot)):
            by_op = watches.setdefault("{}:{}".format(*shown), {})
            by_op.setdefault(file.debug_op, []).append(file)
    chosen = {
        (tensor, iteration): file
        for tensor, by_op in watches.items()
        for iteration, file in enumerate(by_op[min(by_op, key=_BEST_FIRST.index)])
    }
    return dict(sorted(chosen.items(), key=lambda item: item[1]))


def _ordered_nodes(nodes: Mapping[str, Node]) -> list[Node]:
    def needs(name: str) -> Iterator[str]:
        for each in (*map(node_of, nodes[name].inputs), *nodes[name].control_inputs):
            if each in nodes and not nodes[each].op_type.endswith("NextIteration"):
                yield each

    return [nodes[name] for name in in_dependency_order(list(nodes), needs)]


def _ordered_executions(by_time: Sequence[Execution], nodes: Mapping[str, Node]) -> list[Execution]:
    """Puts inputs first. Debug ops run late and clocks differ, so timestamps alone do not."""
    counts = {tensor: iteration + 1 for tensor, iteration in by_time}

    def needs(execution: Execution) -> Iterator[Execution]:
        tensor, iteration = execution
        count, node = counts.get(tensor, 1), nodes.get(node_of(tensor))
        if iteration:
            yield tensor, iteration - 1
        # Only the timestamps tell which input a Merge took in which iteration.
        if node is None or (node.op_type.endswith("Merge") and count > 1):
            return
        for each in node.inputs:
            if counts.get(each, 1) == 1:
                yield each, 0  # one that was not dumped still leads to its own inputs
            elif counts[each] == count:
                yield each, iteration

    not_dumped = sorted(reachable(by_time, needs) - set(by_time))
    ordered = in_dependency_order([*not_dumped, *by_time], needs)
    return [each for each in ordered if each[0] in counts]


def _facts(root: Path, file: TensorFile, problems: list[str]) -> TensorSummary:
    with _noting(problems), careful.reading(file.path):
        head = events.read_head(root, file.path)
        if file.debug_op == files.VALUE:
            return TensorSummary(head)
        vector = events.read_value(root, file.path)
        if file.debug_op == files.NAN_COUNT:
            return summaries.from_nan_count(vector)
        return summaries.from_numeric_summary(vector)
    return TensorSummary(Head("?", None, DAMAGED))


def _notes(found: files.RunFiles) -> Iterator[str]:
    yield from found.problems[:_MOST_PROBLEMS]
    if len(found.problems) > _MOST_PROBLEMS:
        yield f"{len(found.problems) - _MOST_PROBLEMS} more files cannot be read."
    if not found.tensors:
        yield "tfdbg dumped no tensor in this run: nothing was watched, or the run failed."
    elif not found.graphs:
        yield "The dump has no graph files, so op types and inputs are unknown."
    if len(found.metadata) > 1:
        yield (
            f"{len(found.metadata)} runs were dumped into this one folder. "
            "They show as executions of one run."
        )
    if others := sorted({each.debug_op for each in found.tensors}.difference(_BEST_FIRST)):
        yield f"The files of {', '.join(others)} are not shown. DebugDumpDir reads them."


class _Counts(Mapping[int, NonFinite]):
    """tfdbg stores no counts beside values, so each is worked out when first asked for."""

    def __init__(self, known: Sequence[TensorSummary], load: Callable[[int], Array]) -> None:
        self._known = known
        self._load = load
        self._counts: dict[int, NonFinite | None] = {}

    def _count(self, order: int) -> NonFinite | None:
        if order not in self._counts:
            head, counts, _ = self._known[order]
            if not head.missing and head.dtype.startswith(("float", "bfloat", "complex")):
                with suppress(DumpError):  # printing the tensor reports the damage
                    counts = count_non_finite(self._load(order))
            self._counts[order] = counts
        return self._counts[order]

    def __getitem__(self, order: int) -> NonFinite:
        counts = self._count(order) if 0 <= order < len(self._known) else None
        if counts is None:
            raise KeyError(order)
        return counts

    def __iter__(self) -> Iterator[int]:
        return filter(self._count, range(len(self._known)))

    def __len__(self) -> int:
        return sum(1 for _ in self)
