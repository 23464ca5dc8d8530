"""What graphdbg knows of Keras 3 and tf-keras, on any back end. It imports neither."""

import ast
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, wraps
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from graphdbg.backends.protocol import Averaging
from graphdbg.backends.shared.imports import when_imported
from graphdbg.backends.shared.patches import patch
from graphdbg.backends.shared.stacks import frame as frame_record
from graphdbg.backends.shared.stacks import locals_of, owner_of, source_of
from graphdbg.model.graph import MODULE, Frame, Node, Owner, Stack

PACKAGES = ("keras", "tf_keras")
LOOPING_METHODS = frozenset(
    ["evaluate", "fit", "predict", "predict_on_batch", "test_on_batch", "train_on_batch"]
)
RUNNING_METHODS = LOOPING_METHODS | {"call", "predict_step", "test_step", "train_step"}


class Layer(NamedTuple):
    title: str
    applied_at: Frame | None
    """Where the user put it into a model that Keras itself then runs."""


class Position(NamedTuple):
    step: int | None = None
    text: str = ""


_applied: WeakKeyDictionary[Any, Frame | None] = WeakKeyDictionary()
_assembled: WeakKeyDictionary[Any, Frame] = WeakKeyDictionary()
_applied_again: WeakKeyDictionary[Any, dict[int, Frame]] = WeakKeyDictionary()
"""Of a shared layer, by the number of the application."""


def _packages() -> list[Any]:
    return [x for x in map(sys.modules.get, PACKAGES) if x and hasattr(x, "layers")]


def layer_classes(backend: str) -> tuple[type, ...]:
    """Of each Keras that is imported, and has that framework underneath."""
    found = ((x, getattr(sys.modules.get(y), "Layer", None)) for x, y in _LAYER_MODULES.items())
    return tuple(base for package, base in found if base and _backend_of(package) == backend)


def scaler_classes(backend: str) -> tuple[type, ...]:
    """Of Keras 3, whose loss scale is a plain number until the first update."""
    found = getattr(sys.modules.get(_SCALER_MODULE), "LossScaleOptimizer", None)
    return (found,) if found and _backend_of("keras") == backend else ()


def when_classes_exist(undoing: ExitStack, action: Callable[[], None]) -> None:
    """Keras imports its back end before it has any, and that is when an adapter attaches."""
    for module in (*_LAYER_MODULES.values(), _SCALER_MODULE):
        undoing.callback(when_imported(module, action))


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def note_applied(layer: Any, caller: FrameType) -> None:
    """While a model is put together. A Sequential model applies its layers itself."""
    user = next((x for x in _frames(caller) if owner_of(x.f_code.co_filename) is Owner.USER), None)
    if user is None:
        return
    place = frame_record(user.f_code.co_filename, user.f_lineno, user.f_code.co_name)
    if layer not in _applied:
        (_applied if user is caller else _assembled)[layer] = place
    elif user is caller:
        _applied_again.setdefault(layer, {})[len(_applications_of(layer))] = place


def are_symbolic(arguments: Iterable[Any]) -> bool:
    """Whether a layer that is given these is being put into a model."""
    return any(type(each).__name__ == "KerasTensor" for each in arguments)


def note_applications(undoing: ExitStack, backend: str) -> None:
    """For a back end that has no other reason to step in where a layer is called."""
    patched: set[type] = set()

    def patch_layers() -> None:
        for each in set(layer_classes(backend)) - patched:
            patched.add(each)
            patch(undoing, each, "__call__", _noting(each.__call__))

    when_classes_exist(undoing, patch_layers)


def _noting(original: Any) -> Any:
    @wraps(original)
    def __call__(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [x for each in args for x in (each if isinstance(each, list | tuple) else [each])]
        if are_symbolic(given):
            note_applied(layer, sys._getframe(1))
        return original(layer, *args, **kwargs)

    return __call__


def layers_by_path(layer: Any, outer: Sequence[Any] = ()) -> Iterator[tuple[str, Layer]]:
    """Some models open no name scope, so each layer also has a path that leaves the models out."""
    models, found = tuple(each.Model for each in _packages()), described(layer, outer)
    for path in (outer, [each for each in outer if not isinstance(each, models)]):
        yield "/".join(each.name for each in (*path, layer)), found
    for each in _layers_in(layer, is_deep=False):
        yield from layers_by_path(each, (*outer, layer))


def described(layer: Any, outer: Sequence[Any]) -> Layer:
    """`outer` are the layers that have called it, outermost first."""
    built_in = [x for x in (*outer, layer) if type(x).__module__.partition(".")[0] in PACKAGES]
    models = tuple(each.Model for each in _packages())
    # A part of a built-in layer goes by the whole, which is what the user has applied.
    shown = next((each for each in built_in if not isinstance(each, models)), layer)
    if outer and shown not in _applied and shown in built_in:
        _applied[shown] = _found_in_source(shown, [*outer, layer][0]) or _assembled.get(shown)
    title = f"{layer.name} ({type(layer).__name__})"
    return Layer(f"the layer {title}", _applied.get(shown) if shown in built_in else None)


def described_at_a_call(layer: Any, outer: Sequence[Any]) -> Layer:
    """A shared layer has the line of the application that its model is now running."""
    found = described(layer, outer)
    if found.applied_at and outer and (again := applied_again_at(layer)):
        return found._replace(applied_at=again)
    return found


def applied_again_at(layer: Any) -> Frame | None:
    """None unless a model is now running a later application of the layer than its first."""
    if not (places := _applied_again.get(layer)):
        return None
    running = next(keras_frames(sys._getframe(), only=_GRAPH_RUNNERS), ("", {}))[1].get("node")
    numbers = (k for k, each in enumerate(_applications_of(layer)) if each is running)
    return places.get(next(numbers, -1))


def placed(node: Node, layer: Layer | None) -> Node:
    """The node with its layer's name, and with the user's line if Keras's own code made it."""
    if layer is None:
        return node
    node = node._replace(attrs={**node.attrs, MODULE: layer.title})
    if layer.applied_at is None:
        return node
    if node.forward and node.forward.stack:
        stack = _through(node.forward.stack, layer.applied_at)
        return node._replace(forward=node.forward._replace(stack=stack))
    return node._replace(stack=_through(node.stack, layer.applied_at))


def _through(stack: Stack, applied_at: Frame) -> Stack:
    """Unless the user's own code has called the layer, or the layer has called the user's."""
    calls = [k for k, each in enumerate(stack) if each.function in ("call", *_GRAPH_RUNNERS)]
    first = calls[0] if calls else len(stack)
    if not calls or any(each.owner is Owner.USER for each in stack[first:]):
        return stack
    return (*stack[:first], applied_at, *stack[first:])


def _found_in_source(layer: Any, model: Any) -> Frame | None:
    """For a model that was built before the watching began: the one call that can have made it."""
    kind = type(layer).__name__
    files = {x.f_code.co_filename for x in _frames(sys._getframe())}
    calls = [
        (file, line, name)
        for file in sorted(files)
        if owner_of(file) is Owner.USER
        for called, line, name in _calls_in(file)
        if called == kind
    ]
    named = [each for each in calls if each[2] == layer.name]
    alike = [x for x in _layers_in(model) if type(x) is type(layer)]
    if len(named) != 1 and len(calls) == len(alike):
        named = [call for call, each in zip(calls, alike, strict=True) if each is layer]
    found = named if len(named) == 1 else calls
    return frame_record(found[0][0], found[0][1], "<model>") if len(found) == 1 else None


@lru_cache(64)
def _calls_in(file: str) -> list[tuple[str, int, object]]:
    """Each with the last word of what is called, its line, and its `name` argument."""
    found = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("\n".join(source_of(file)))):
            if isinstance(node, ast.Call):
                called = getattr(node.func, "attr", getattr(node.func, "id", ""))
                names = (getattr(x.value, "value", None) for x in node.keywords if x.arg == "name")
                found.append((node.lineno, node.col_offset, called, next(names, None)))
    return [(called, line, name) for line, _, called, name in sorted(found, key=lambda x: x[:2])]


def keras_frames(
    frame: FrameType | None, only: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the variables of each of Keras's own functions on the stack, innermost first."""
    while frame is not None:
        name = frame.f_code.co_name
        is_wanted = not only or name in only
        if is_wanted and str(frame.f_globals.get("__name__")).partition(".")[0] in PACKAGES:
            yield name, locals_of(frame)
        frame = frame.f_back


def position_at(frame: FrameType | None, is_finished: bool | None = None) -> Position:
    """As Keras's progress bar counts, from 1. Without `is_finished`, the step is not looked up."""
    words: list[str] = []
    step = None
    for name, known in keras_frames(frame):
        first = known.get("begin_step", known.get("step"))
        if name in ("fit", "evaluate", "predict") and not words and isinstance(first, int):
            last = first + _steps_per_execution(known["self"]) - 1
            batch = f"batch {first + 1}" if last == first else f"batches {first + 1} to {last + 1}"
            words = [batch if name == "fit" else f"{batch} of {name}"]
            if name == "fit" and is_finished is not None:
                step = _step_of(known["self"].optimizer, is_finished)
        if name == "fit" and "epoch" in known:
            words.insert(0, f"epoch {known['epoch'] + 1}")
    return Position(step, ", ".join(words))


def is_imported() -> bool:
    return "keras" in sys.modules or "tf_keras" in sys.modules


def averaging_at(frame: FrameType | None) -> Averaging | None:
    """None outside the steps of `fit` and `evaluate`."""
    for name, known in keras_frames(frame, only=("fit", "evaluate")):
        if isinstance(first := known.get("begin_step", known.get("step")), int):
            model = known["self"]
            module = getattr(model.train_step, "__module__", None) or ""
            steps, is_sure = _steps_per_execution(model), module.partition(".")[0] in PACKAGES
            found = Averaging(first // steps + 1, name == "fit", is_sure)
            if (count := _sample_count(model)) is not None:
                return found._replace(samples=lambda: float(count.numpy()))
            batches = getattr(known.get("epoch_iterator"), "num_batches", None)
            return found._replace(may_be_short=steps == 1 and first + 1 >= (batches or 0))
    return None


# The uses of Keras's private API.

_LAYER_MODULES = {"keras": "keras.src.layers.layer", "tf_keras": "tf_keras.src.engine.base_layer"}
_GRAPH_RUNNERS = ("_run_through_graph", "_run_internal_graph")
_SCALER_MODULE = "keras.src.optimizers.loss_scale_optimizer"


def _backend_of(package: str) -> str:
    """It may be asked in the midst of the package's import."""
    return str(sys.modules["keras.src.backend"].backend()) if package == "keras" else "tensorflow"


def _applications_of(layer: Any) -> list[Any]:
    return list(layer._inbound_nodes)


def _layers_in(model: Any, is_deep: bool = True) -> list[Any]:
    return list(model._flatten_layers(include_self=is_deep, recursive=is_deep))


def _sample_count(model: Any) -> Any:
    """The variable behind the mean loss. None on JAX, where it has no value during a loop."""
    if tracker := getattr(model, "_loss_tracker", None):
        return tracker.count if _backend_of("keras") == "tensorflow" else None
    return getattr(
        getattr(getattr(model, "compiled_loss", None), "_total_loss_mean", None), "count", None
    )


def _steps_per_execution(model: Any) -> int:
    found = getattr(model, "steps_per_execution", None) or model._steps_per_execution
    return 1 if found is None else int(found.numpy() if hasattr(found, "numpy") else found)


def _step_of(optimizer: Any, is_finished: bool) -> int | None:
    """None if the optimizer is not the one that trains, as in a GAN's own `train_step`."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    batches = getattr(inner, "gradient_accumulation_steps", None)
    count = int((inner._iterations if batches else optimizer.iterations).numpy())
    return math.ceil((count if is_finished else count + 1) / (batches or 1)) or None
