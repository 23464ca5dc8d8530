"""Summaries for TensorBoard: `tf.summary`."""

import os
import re
from typing import Any, Self

import numpy as np

from graphdbg.formats import protos
from graphdbg.formats.events import writer
from graphdbg.mini.errors import missing
from graphdbg.mini.graph import Graph, get_default_graph, name_scope
from graphdbg.mini.op_type import NUMBERS, OpType
from graphdbg.mini.tensor import Array, Tensor, string
from graphdbg.model.graph import Node


def _histogram_of(values: Array, tag: str) -> bytes:
    if not np.isfinite(values).all():  # as in TensorFlow
        word = "Nan" if np.isnan(values).any() else "Infinity"
        raise ValueError(f"{word} in summary histogram for: {tag}")
    return writer.histogram_summary(tag, values)


def _summary_op(kind: str, compute: Any, dry_run: Any) -> OpType:
    return OpType(kind, "values", compute, accepts=NUMBERS, out=string, dry_run=dry_run, tag="")


_scalar = _summary_op(
    "ScalarSummary", lambda x, tag: writer.scalar_summary(tag, x.item()), lambda x, tag: x.item()
)
_histogram = _summary_op("HistogramSummary", _histogram_of, lambda x, tag: 0)
# Messages that follow one another read as one, with all their values.
_merge = OpType(
    "MergeSummary", "*inputs", lambda *xs: b"".join(x.item() for x in xs), dry_run=lambda *xs: 0
)


def _tagged(op_type: OpType, name: str, values: Any) -> Tensor:
    with name_scope(re.sub(r"[^-/\w.]", "_", name).lstrip("/"), op_type.name, [values]) as scope:
        return op_type(values, tag=scope[:-1], name=scope)


def scalar(name: str, tensor: Any) -> Tensor:
    return _tagged(_scalar, name, tensor)


def histogram(name: str, values: Any) -> Tensor:
    return _tagged(_histogram, name, values)


def merge(inputs: list[Tensor], name: str | None = None) -> Tensor:
    with name_scope(name, "Merge", inputs):
        return _merge(inputs)


def merge_all(*, scope: str = "", name: str | None = None) -> Tensor | None:
    """The summaries of the default graph whose names match `scope`; None if there are none."""
    ops = [op for op in get_default_graph().get_operations() if op.op_type in (_scalar, _histogram)]
    found = [op.outputs[0] for op in ops if re.match(scope, op.name)]
    return merge(found, name) if found else None


class FileWriter:
    """Writes each event at once, so `max_queue` and `flush_secs` are ignored."""

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        graph: Graph | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str | None = None,
    ) -> None:
        self._writer = writer.EventWriter(logdir, filename_suffix or "")
        if graph is not None:
            self.add_graph(graph)

    def add_summary(self, summary: Any, global_step: Any = None) -> None:
        """Takes what a run gave for a summary tensor, or a `Summary`."""
        if not isinstance(summary, bytes) and not hasattr(summary, "SerializeToString"):
            raise TypeError(f"expected the result of running a summary, got {summary!r:.80}")
        data = summary if isinstance(summary, bytes) else summary.SerializeToString()
        self._writer.add_summary(data, int(global_step or 0))

    def add_graph(self, graph: Graph, global_step: Any = None) -> None:
        self._writer.add_graph(
            Node(
                op.name,
                op.type,
                tuple(each.name for each in op.inputs),
                tuple(each.name for each in op.control_inputs),
            )
            for op in graph.get_operations()
        )

    def flush(self) -> None:
        """Does nothing, as nothing is held back."""

    def close(self) -> None:
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def __getattr__(name: str) -> Any:
    if name == "Summary":  # on first use, as it needs the tensorboard package
        return protos.message_class("Summary")
    raise missing(__name__, name)
