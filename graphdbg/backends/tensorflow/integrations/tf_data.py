"""Finds the function of an input pipeline that a batch has come through."""

import os
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graphdbg.backends.shared.keras import keras_frames
from graphdbg.backends.shared.stacks import graph_with_sources
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.describe import python_function_of, traced_stack
from graphdbg.backends.tensorflow.ops import meaning_of
from graphdbg.model.graph import SOURCE, Frame, Graph, Kind, Node, Owner, user_frame
from graphdbg.model.ordering import reachable

_PARTIAL = ("div", "log", "log1p", "sqrt", "rsqrt", "pow", "reciprocal", "acos", "asin", "atanh")
"""Ops that make a fault of some ordinary inputs."""


class Source(NamedTuple):
    text: str
    frame: Frame


class TakenBatch(NamedTuple):
    tensors: Any
    dataset: Any


class _Latest(threading.local):
    batch: Any = None
    iterator: Any = None


_latest = _Latest()


def note_batch(iterator: Any, batch: Any) -> None:
    _latest.batch, _latest.iterator = batch, weakref.ref(iterator)


def latest_batch() -> TakenBatch:
    return TakenBatch(_latest.batch, _latest.iterator and private.dataset_of(_latest.iterator()))


def sources_of(given: Mapping[str, Any], latest: TakenBatch) -> dict[str, Source]:
    """By the names of those given tensors that are a dataset, an iterator, or a batch of one."""
    batch = set(map(id, tf.nest.flatten(latest.tensors, expand_composites=True)))
    in_keras = (
        x.get("iterator") for name, x in keras_frames(sys._getframe()) if name == "function"
    )
    of_keras = private.dataset_of(next(in_keras, None))
    handles = [each for each in given.values() if each.dtype in (tf.resource, tf.variant)]
    by_handle = private.datasets_behind([x for x in handles if not private.variable_type(x)])
    found = {}
    for name, tensor in given.items():
        dataset = latest.dataset if id(tensor) in batch else None
        datasets = (x for x in (by_handle.get(id(tensor)), dataset, of_keras) if x is not None)
        if (dataset := next(datasets, None)) is not None and (source := _source_in(dataset)):
            found[name] = source
    return found


def _source_in(dataset: Any) -> Source | None:
    """The user's one line that can make a fault, or else the last that computes floats."""
    lines = list(_lines_of(dataset))
    likely = list(dict.fromkeys(frame for frame, is_likely in lines if is_likely))
    if not lines:
        return None
    frame = likely[-1] if likely else lines[-1][0]
    places = ", ".join(f"{os.path.basename(x.file)}:{x.line}" for x in likely[:-1])
    others = f" (it can also be made at {places})" if places else ""
    function = frame.function or "<lambda>"
    return Source(f"the input pipeline, whose Dataset.map runs {function}{others}", frame)


def _lines_of(dataset: Any) -> Iterator[tuple[Frame, bool]]:
    for graph in private.functions_in(dataset):
        for op in graph.get_operations():
            meaning = meaning_of(Node("", op.type)).op
            if frame := python_function_of(op):
                yield frame, True
            elif meaning.makes_faults and any(each.dtype.is_floating for each in op.outputs):
                frame = user_frame(traced_stack(op))
                is_inside = frame and frame.function in graph.name.replace("lambda", "<lambda>")
                if frame and frame.owner is Owner.USER and is_inside and op.inputs:
                    yield frame, meaning.name in _PARTIAL and not _is_total(op, meaning.name)


def _is_total(op: Any, name: str) -> bool:
    """Whether a constant rules the fault out, as in `x / 255` and `x ** 2`."""
    second = tf.get_static_value(op.inputs[1]) if name in ("div", "pow") else None
    if second is None:
        return False
    return bool(np.all(second != 0 if name == "div" else (second >= 0) & (second % 1 == 0)))


def with_sources(graph: Graph, sources: Mapping[str, Source]) -> Graph:
    """A feed takes its pipeline's line, and so does an op that draws from an iterator."""
    nodes = dict(graph.nodes)
    for name, source in sources.items():
        if name not in nodes:
            continue
        is_a_batch = nodes[name].kind is Kind.FEED
        later = reachable([name], lambda each: _handed_on(graph, each))
        loads = [each for each in later if graph.meaning(each).op.name == "load"]
        if is_a_batch and not loads:
            loads = [name]
        for each in (nodes[x] for x in loads):
            attrs = {**each.attrs, SOURCE: source.text}
            nodes[each.name] = each._replace(attrs=attrs, stack=(*each.stack, source.frame))
    return graph_with_sources(list(nodes.values()), graph.translation) if sources else graph


def _handed_on(graph: Graph, name: str) -> list[str]:
    """Along the handles, up to the op that gives their values."""
    node = graph.nodes[name]
    holds_a_handle = any(word in node.op_type for word in ("Iterator", "Optional", "Dataset"))
    is_on_the_way = holds_a_handle or node.op_type in ("Identity", "LoopVariable", "If", "tensor")
    is_a_handle = node.kind is Kind.FEED and node.attrs.get("dtype") in ("resource", "variant")
    is_the_end = graph.meaning(name).op.name == "load" and "Optional" not in node.op_type
    return list(graph.recipients(name)) if (is_on_the_way or is_a_handle) and not is_the_end else []
