"""Notices a NaN that an op turns into an integer or a truth value, where no result shows it.

Inside a module no function mode is on. But a tensor's methods and operators that may decide are
always heard. So only a class whose code leads to such a function of `torch` needs a mode.
"""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from itertools import filterfalse
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.patches import patch
from graphdbg.backends.torch import private
from graphdbg.backends.torch.check.deciding_code import METHODS, SURE_DECISIONS, Reach
from graphdbg.backends.torch.containers import leaves, tensors_in
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations import layers
from graphdbg.backends.torch.intercept.call_log.entries import Entry
from graphdbg.backends.torch.intercept.call_log.module_snapshot import ModuleSnapshot
from graphdbg.backends.torch.intercept.function_mode import Heard, OwnMode, thread
from graphdbg.backends.torch.intercept.function_traits import traits_of
from graphdbg.backends.torch.internal import Internal
from graphdbg.backends.torch.replay.trace.events import Trace
from graphdbg.backends.torch.replay.trace.versions import Value, values_in
from graphdbg.model.graph import Owner
from graphdbg.model.ordering import grouped

_STEPS_BETWEEN_LOOKS = 256
_STEPS_BETWEEN_SEARCHES = 16 * _STEPS_BETWEEN_LOOKS
_METHODS = {
    name: getattr(torch.Tensor, name)
    for name in (*METHODS, "__eq__", "__ne__", "item", "__float__")
}
_method_patches = ExitStack()
_WITH_FAST_PATHS = (
    torch.nn.MultiheadAttention, torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer
)  # fmt: skip
"""They take another path under a mode."""


def holds_no_float(result: Any) -> bool:
    """Whether it is made of integers, truth values and text."""
    if isinstance(result, torch.Tensor):
        return not (result.is_floating_point() or result.is_complex())
    for _, each in leaves("", result, is_a_result=True):
        if isinstance(each, torch.Tensor):
            if not holds_no_float(each):
                return False
        elif np.asarray(each).dtype.kind in "fc":
            return False
    return bool(tensors_in(result)) or _is_an_answer(result)


def _is_an_answer(item: Any) -> bool:
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple):
        return any(map(_is_an_answer, item))
    return isinstance(item, int | str | np.ndarray | np.generic)


class ModuleProber(OwnMode):
    """Hears the code of the `wanted` classes of modules, for one outermost call.

    Those that turn out to need it are added to `heard_kinds`.
    """

    def __init__(self, wanted: set[type], heard_kinds: set[type]) -> None:
        super().__init__()
        self.wanted, self._heard_kinds = wanted, heard_kinds
        self.current: type | None = None

    def run(self, root: Any, heard: Heard) -> Any:
        try:
            thread.prober = self
            return self.call(root, heard.proceed, heard.args, heard.kwargs)
        finally:
            thread.prober = None

    @private.not_compiled
    def call(self, module: Any, function: Any, args: Any, kwargs: Any) -> Any:
        outer, kind = self.current, type(module)
        callback = private.set_compiler_callback(None)
        was_on = outer and private.FUNCTION_MODES.remove(self)
        try:
            self.current = kind if kind in self.wanted else None
            if self.current:
                private.FUNCTION_MODES.add(self)
            private.set_compiler_callback(callback)
            return function(*args, **kwargs)
        finally:
            private.set_compiler_callback(None)
            self.current = outer
            if kind in self.wanted:
                private.FUNCTION_MODES.remove(self)
            if was_on:
                private.FUNCTION_MODES.add(self)
            private.set_compiler_callback(callback)

    def stay_in_this_module(self) -> None:
        if self.current:
            self._heard_kinds.add(self.current)

    @private.not_compiled
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling() or thread.prober is not self:
            return function(*args, **(kwargs or {}))
        callback = private.set_compiler_callback(None)
        try:
            traits = traits_of(function)
            if traits.job == "describes":
                return function(*args, **(kwargs or {}))
            frame, decisions = sys._getframe(1), thread.decisions
            result = call_from(frame, function, *args, **(kwargs or {}))
            is_a_float = type(result) is torch.Tensor and result.is_floating_point()
            if traits.may_decide and not (is_a_float or private.is_building_a_graph()):
                with Internal():
                    decides = decisions and decisions.note(traits, args, result, frame)
                    if decides and function not in _METHODS.values():
                        self.stay_in_this_module()
            return result
        finally:
            private.set_compiler_callback(callback)


def patch_deciding_methods(undoing: ExitStack) -> None:
    for name in ("lt", "le", "gt", "ge"):
        operator = f"__{name}__"
        patch(undoing, torch.Tensor, operator, _heard(getattr(torch.Tensor, operator), name))
    undoing.enter_context(_method_patches)
    for name in _METHODS:
        # Dynamo looks up no operator.
        ending = undoing if name.startswith("__") else _method_patches
        original = getattr(torch.Tensor, name)
        patch(ending, torch.Tensor, name, _HeardInModules(original, _heard(original, name)))


def hide_from_dynamo(is_compiling: bool) -> None:
    """It could not trace the patched methods. Without them, more classes need a mode."""
    table = private.dynamos_tensor_methods()
    table.update((name, each) for name, each in _METHODS.items() if name in table)
    if is_compiling:
        _method_patches.close()


class _HeardInModules:
    """Stands for a method. Outside a module it gives that very one, which subclasses know."""

    def __init__(self, original: Any, heard: Callable[..., Any]) -> None:
        self.original, self._heard = original, heard

    @private.not_compiled
    def __get__(self, instance: Any, kind: Any = None) -> Any:
        if instance is None or thread.decisions is None:
            return self.original.__get__(instance, kind)
        return MethodType(self._heard, instance)


@private.not_compiled
def _with_a_mode(original: Any, helper: Any, /, *args: Any, **kwargs: Any) -> Any:
    heard = Heard(partial(original, helper), args, kwargs, sys._getframe(1))
    if (prober := thread.prober) is None:
        return ModuleProber({type(helper)}, set()).run(helper, heard)
    prober.wanted.add(type(helper))
    return prober.call(helper, heard.proceed, args, kwargs)


@cache
def _heard(original: Any, name: str) -> Callable[..., Any]:
    @private.not_compiled
    def method(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (thread.decisions or private.has_function_mode()):
            return original(*args, **kwargs)
        if name == "to" and _casts_between_floats(*args):  # as each norm of a language model does
            return original(*args, **kwargs)
        frame, decisions, prober = sys._getframe(1), thread.decisions, thread.prober
        callback = private.set_compiler_callback(None)
        try:
            result = call_from(frame, original, *args, **kwargs)
            is_ours = thread.is_silenced or private.is_quiet()
            if decisions and type(result) is float and math.isnan(result) and not is_ours:
                decisions.nan_taken_at = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            with private.Unheard():
                is_a_float = isinstance(result, torch.Tensor) and result.is_floating_point()
            if is_a_float or not decisions or (prober and prober in private.FUNCTION_MODES.modes()):
                return result
            if not (is_ours or private.is_building_a_graph()):
                with Internal():
                    decisions.note(traits_of(_METHODS[name]), args, result, frame)
            return result
        finally:
            private.set_compiler_callback(callback)

    return method


def _casts_between_floats(tensor: Any, *to: Any) -> bool:
    """Such a cast hides nothing, and gives no warning that would need its caller's line."""
    is_plain = type(tensor) is torch.Tensor and not private.has_function_mode()
    is_to_floats = len(to) == 1 and type(to[0]) is torch.dtype and to[0].is_floating_point
    return is_plain and is_to_floats and tensor.is_floating_point()


def _needs_a_mode(roots: list[Any]) -> bool:
    reach = Reach(roots)
    if not _are_methods_heard():
        return reach.has_a_function or reach.has_a_method or bool(reach.helpers)
    # A mode for all of a policy's code would slow each move, for a method that seldom runs.
    for kind, name in reach.helpers:
        if type(original := vars(kind)[name]) is not _HeardInModules:
            heard = partial(_with_a_mode, original)
            patch(_method_patches, kind, name, _HeardInModules(original, heard))
    return reach.has_a_function


def _are_methods_heard() -> bool:
    return type(vars(torch.Tensor).get("to")) is _HeardInModules


def probed(
    entry: Entry, heard: Heard, earlier: EarlierSteps, observer: Observer
) -> tuple[Heard, bool]:
    """The call, noting its decisions in `thread.decisions`; and whether those are all of them."""
    root, snapshot = entry.callee, entry.snapshot
    if snapshot is None or thread.prober is not None:
        return heard, False
    known = earlier.looked_into.setdefault((root.training, _are_methods_heard()), set())
    # A custom op may decide too, and a table of functions may have changed.
    is_a_look = (earlier.count + 1) % _STEPS_BETWEEN_LOOKS == 0
    if is_a_look and (earlier.count + 1) % _STEPS_BETWEEN_SEARCHES == 0:
        known.clear()
    functions = [*filter(callable, heard.args), *filter(callable, heard.kwargs.values())]
    is_new = not snapshot.code <= known
    hears_all = is_new or is_a_look or root in earlier.deciding
    hears_all = hears_all or bool(functions and _needs_a_mode(functions))
    if not hears_all and earlier.heard_kinds.isdisjoint(snapshot.kinds):
        return heard, False
    if snapshot.is_compiled:
        if root not in earlier.compiled:
            earlier.compiled.add(root)
            heard = heard.through(_first_compiled_call, (list(snapshot.modules()), observer))
        return heard, False
    if is_new:
        known |= snapshot.code
        earlier.heard_kinds |= _kinds_that_need_a_mode(snapshot, earlier.heard_kinds)
    wanted, scripted = earlier.heard_kinds & snapshot.kinds, []
    if hears_all:
        own = filterfalse(layers.is_built_in_module, snapshot.kinds)
        wanted |= {kind for kind in own if not issubclass(kind, _WITH_FAST_PATHS)}
        scripted = [x for x in snapshot.modules() if isinstance(x, torch.jit.ScriptModule)]
        code = " ".join(str(getattr(each, "code", "")) for each in scripted)
        if root not in earlier.deciding and any(f".{name}(" in code for name in SURE_DECISIONS):
            say_of_compiled_decision(observer)
    if wanted:
        heard = heard.through(ModuleProber(wanted, earlier.heard_kinds).run, root)
    return heard, hears_all and not scripted


def _kinds_that_need_a_mode(snapshot: ModuleSnapshot, known: set[type]) -> set[type]:
    by_kind: dict[Any, list[Any]] = grouped((type(each), each) for each in snapshot.modules())
    kinds = (x for x in by_kind.keys() - known if not issubclass(x, _WITH_FAST_PATHS))
    return {kind for kind in kinds if _needs_a_mode(by_kind[kind])}


def _first_compiled_call(about: tuple[list[Any], Observer], heard: Heard) -> Any:
    """If it compiles nothing, its graphs are older than the watching. Its code may still tell."""
    (modules, observer), graphs, result = about, thread.graphs_compiled, heard.make()
    if graphs == thread.graphs_compiled and Reach(modules).may_decide:
        observer.say_once(
            "compiled decision",
            "A model was compiled before the watching began, and its code may compare floats or "
            "make integers of them. If it also returns floats, a NaN that only such an op takes is "
            "not seen.",
        )
    return result


def say_of_compiled_decision(observer: Observer) -> None:
    observer.say_once(
        "compiled decision",
        "Compiled or scripted code compares floats, or makes integers of them. If it also returns "
        "floats, a NaN that only such an op takes is not seen.",
    )


def has_a_decision(graph: Any) -> bool:
    """Whether a graph that dynamo has captured makes integers or truth values of floats."""

    def is_float(node: Any) -> bool | None:
        made = tensors_in(private.example_of(node))
        return made[-1].is_floating_point() if made else None

    return any(
        is_float(node) is False
        and any(map(is_float, node.all_input_nodes))
        and not str(getattr(node.target, "__name__", node.target)).startswith(("is", "new_", "get"))
        for part in graph.modules()  # with the branches of a `cond`
        if isinstance(part, torch.fx.GraphModule)
        for node in part.graph.nodes
    )


def loose_answers(trace: Trace, only_if_read: bool) -> list[Value]:
    """The finite values that come from faults and that no op took: the program itself did.

    With `only_if_read`, only those that are known to have become Python values, as an index does.
    """
    read = {x for event in trace.events if not event.outputs for x in values_in(event.arguments)}
    events = [each for each in trace.events if values_in(each.outputs)]
    used = {value for event in events for value in values_in(event.arguments)}
    touched: set[Value] = set()
    found = []
    for event in events:
        if any(each.faults or each in touched for each in values_in(event.arguments)):
            made = values_in(event.outputs)
            touched.update(made)
            # Of values and their indices, a program often wants just one.
            found += [x for x in made if not x.faults] if used.isdisjoint(made) else []
    return [each for each in found if each in read or not only_if_read]


def lines_of_fixed_decisions(trace: Trace) -> set[tuple[str, int]]:
    """Those that make integers only of floats which the code has made of constants."""
    varying: set[Value] = set()
    is_fixed: dict[tuple[str, int], bool] = {}
    for event in trace.events:
        given, operator = values_in(event.arguments), event.operator
        is_new = operator is None or operator.name == "lift_fresh" or operator.draws
        if is_new or not varying.isdisjoint(given):
            varying.update(values_in(event.outputs))
        floats = [each for each in given if each.dtype.is_floating_point]
        if floats and not all(each.dtype.is_floating_point for each in values_in(event.outputs)):
            frames = [each for each in event.site.stack() if each.owner is not Owner.FRAMEWORK]
            for line in (each[:2] for each in frames[-1:]):
                is_fixed[line] = is_fixed.get(line, True) and varying.isdisjoint(floats)
    return {line for line, fixed in is_fixed.items() if fixed}
