"""Notes which Keras layer made each op of a graph that is being traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

from graphdbg.backends.shared import keras

_changes: WeakKeyDictionary[Any, list[tuple[int, keras.Layer | None]]] = WeakKeyDictionary()
"""For each graph, the layer that was being traced from each count of ops on."""


def classes() -> tuple[type, ...]:
    """The base class of the layers, in each Keras that runs on TensorFlow."""
    return keras.layer_classes("tensorflow")


@contextmanager
def tracing(graph: Any, layer: keras.Layer) -> Iterator[None]:
    changes = _changes.setdefault(graph, [])
    outer = changes[-1][1] if changes else None
    changes.append((graph.num_operations(), layer))
    try:
        yield
    finally:
        changes.append((graph.num_operations(), outer))


def layers_of(graph: Any) -> dict[Any, keras.Layer]:
    """The layer that made each op."""
    changes, ops = _changes.get(graph, []), graph.get_operations()
    stretches = pairwise([*changes, (len(ops), None)])
    return {op: layer for (start, layer), (end, _) in stretches if layer for op in ops[start:end]}
