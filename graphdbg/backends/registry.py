"""Finds the adapter for a target, without importing a framework that the program has not."""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.imports import when_imported
from graphdbg.backends.shared.stand_in import StandIn
from graphdbg.backends.together import Together

_ADAPTERS = {
    "graphdbg.mini": "graphdbg.backends.mini.attach",
    "tensorflow": "graphdbg.backends.tensorflow.attach",
    "onnxruntime": "graphdbg.backends.onnx.attach",
    "torch": "graphdbg.backends.torch.attach",
}


def stand_in_for(target: object, observer: Observer) -> StandIn:
    if isinstance(target, StandIn):
        # One of the same kind takes the older one's place, so that there is one prompt.
        if type(target._graphdbg_observer) is not type(observer):
            observer = Together(target._graphdbg_observer, observer)
        target = target._graphdbg_target
    packages = {each.__module__.partition(".")[0] for each in target.__class__.__mro__}
    for framework, adapter in _ADAPTERS.items():
        # A step function belongs to no framework, but only PyTorch has them.
        is_step = framework == "torch" and callable(target)
        if framework in sys.modules and (is_step or framework.partition(".")[0] in packages):
            stand_in: StandIn | None = importlib.import_module(adapter).stand_in_for(
                target, observer
            )
            if stand_in is not None:
                return stand_in
    raise TypeError(
        f"graphdbg cannot debug a {type(target).__name__}. Give it a TensorFlow Session or "
        "MonitoredSession, a graphdbg.mini Session, an ONNX Runtime InferenceSession, or, once "
        "torch is imported, a module or a step function."
    )


def observe_new_sessions(observer: Observer) -> None:
    """From now on, for each framework from when the program imports it."""
    for framework, adapter in _ADAPTERS.items():
        when_imported(framework, partial(_observe_new_sessions, adapter, observer))


def _observe_new_sessions(adapter: str, observer: Observer) -> None:
    importlib.import_module(adapter).observe_new_sessions(observer)


def observed_iterations(
    batches: Iterable[Any],
    observer: Observer,
    loop: FrameType,
    report: Callable[[BaseException], None],
) -> Iterator[Any]:
    adapter = importlib.import_module(_ADAPTERS["torch"])
    return adapter.observed_iterations(batches, observer, loop, report)  # type: ignore[no-any-return]


def frameworks_in_use() -> dict[str, str]:
    """The version of each framework that the program has imported, by its name for people."""
    names = {"tensorflow": "TensorFlow", "onnxruntime": "ONNX Runtime", "torch": "PyTorch"}
    return {
        name: getattr(sys.modules[module], "__version__", "?")
        for module, name in names.items()
        if module in sys.modules
    }
