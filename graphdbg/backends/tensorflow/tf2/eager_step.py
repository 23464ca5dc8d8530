"""A step of eager ops. Their tensors never change, so keeping them is all the capture."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from graphdbg.backends.modes import Mode, Profile
from graphdbg.backends.protocol import UNCERTAIN, Faults, Outcome, Trouble
from graphdbg.backends.shared import keras, stacks
from graphdbg.backends.shared.keras import Layer
from graphdbg.backends.shared.screening import may_hide_a_fault
from graphdbg.backends.shared.stacks import NotedStack
from graphdbg.backends.tensorflow import op_types
from graphdbg.backends.tensorflow.evidence import Evidence
from graphdbg.backends.tensorflow.kernels import is_readable, to_array, value_of
from graphdbg.backends.tensorflow.ops import meaning_of
from graphdbg.backends.tensorflow.plan import Plan
from graphdbg.backends.tensorflow.private import is_stateful
from graphdbg.backends.tensorflow.tf2 import hooks, pipelines, private
from graphdbg.backends.tensorflow.tf2.outline import Outline, named_leaves, op_name, variable_names
from graphdbg.backends.tensorflow.tf2.recipe import EagerRecipe
from graphdbg.model.graph import Frame, Graph, Node
from graphdbg.model.ops import Op
from graphdbg.model.run import Skipped
from graphdbg.model.values import Array, all_finite, faults_in

_MOST_FRAMES_TO_A_GRADIENT = 16


class Event(NamedTuple):
    op: Any
    """Its type, or the function that was called."""
    inputs: Sequence[Any]
    attrs: Sequence[Any]
    outputs: Sequence[Any]
    name: str
    stack: NotedStack
    layer: Layer | None
    forward: int | None
    """The number of the event that this one differentiates."""


@cache
def _meaning(op_type: str) -> Op:
    return meaning_of(Node("", op_type)).op


def _tensors(name: str, structure: Any) -> dict[str, Any]:
    leaves = named_leaves(name, structure)
    return {name: each for name, each in leaves if private.is_eager_tensor(each)}


class EagerCall:
    def __init__(self, name: str, given: Mapping[str, Any]) -> None:
        self.arguments = (name, given)
        self.tensors = {k: x for key, item in given.items() for k, x in _tensors(key, item).items()}

    def fetch_names(self) -> Sequence[str]:
        return [self.arguments[0]]

    def feeds(self) -> Mapping[str, Array]:
        readable = (pair for pair in self.tensors.items() if is_readable(pair[1]))
        return {f"{op_name(name)}:0": to_array(each) for name, each in readable}


class FoundCall(EagerCall):
    """A step that the program has not marked."""

    def __init__(self, give_way: Callable[[Exception | None], None]) -> None:
        super().__init__("step", {})
        self.give_way = give_way


class EagerStep:
    def __init__(self, call: EagerCall, mode: Mode) -> None:
        self._call, self._mode = call, mode
        self.events: list[Event] = []
        self.losses: list[Any] = []
        self.gradients: list[Any] = []
        """They count if no update follows, as when the program adds them up itself."""
        self.written: dict[int, Any] = {}
        """Handles, by id."""
        self.error: Exception | None = None
        self.skipped: Skipped | None = None
        self.complete: object = None
        self.trouble = Trouble()
        self._position = keras.position_at(sys._getframe(), is_finished=False)
        self._made: set[int] = set()
        self._before: dict[int, Any] = {}
        self._results: dict[str, Any] = {}
        self._differentiated: set[int] = set()
        self._gradient: tuple[object, int | None] = (None, None)
        """What stands for the running gradient function, and its forward event."""

    def note(self, op: Any, inputs: Any, attrs: Any, outputs: Any, name: str | None) -> None:
        # The lists are the program's own, and a TensorArray empties its list as it is read.
        frame, inputs, outputs = sys._getframe(2), tuple(inputs), tuple(outputs or ())
        if not self._made.issuperset(map(id, inputs)):
            for variable, value in zip(
                private.variables_read_for(frame, len(inputs)), inputs, strict=True
            ):
                if variable is not None and value.dtype != tf.resource:
                    self._add(
                        "ReadVariableOp",
                        [variable.handle],
                        ("dtype", value.dtype),
                        [value],
                        None,
                        frame,
                    )
        self._add(op, inputs, attrs, outputs, name, frame)

    def _add(
        self, op: Any, inputs: Any, attrs: Any, outputs: Any, name: str | None, frame: FrameType
    ) -> None:
        if op == "ReadVariableOp" and id(inputs[0]) not in self.written:
            self._before.setdefault(id(inputs[0]), outputs[0])
        elif isinstance(op, str) and op_types.WRITES.match(op):
            self.written.update((id(x), x) for x in inputs if x.dtype == tf.resource)
        self._made.update(map(id, outputs))
        forward = None
        if hooks.thread.gradients:
            forward = self._forward(frame) if isinstance(op, str) else self._forward_call(inputs)
        scope = (
            private.eager_scope()
            if forward is None
            else f"gradient_tape/{self.events[forward].name}/"
        )
        title = scope + (name or (op if isinstance(op, str) else "call")).rpartition("/")[2]
        stack, layer = NotedStack(frame), hooks.thread.layer
        self.events.append(Event(op, inputs, attrs, outputs, title, stack, layer, forward))

    def has_made_any_of(self, tensors: Sequence[Any]) -> bool:
        return not self._made.isdisjoint(map(id, tensors))

    def before_function(self, function: Any, arguments: Sequence[Any]) -> None:
        """What it does to its variables goes unseen, so each may be read and written."""
        for handle in (each for each in arguments if private.variable_type(each)):
            if id(handle) not in self.written and id(handle) not in self._before:
                self._before[id(handle)] = _value_of(handle)
            if private.may_write(function):
                self.written[id(handle)] = handle

    def _forward(self, frame: FrameType) -> int | None:
        found = private.gradient_in_progress(frame, _MOST_FRAMES_TO_A_GRADIENT)
        if found is None:
            return None
        key, op_type, tensors = found
        if key is not self._gradient[0]:
            known = set(map(id, tensors))
            alike = [
                number
                for number, each in reversed(list(enumerate(self.events)))
                if each.op == op_type
                and each.forward is None
                and number not in self._differentiated
            ]
            sure = (
                k
                for k in alike
                if not known.isdisjoint(map(id, (*self.events[k].inputs, *self.events[k].outputs)))
            )
            number = next(sure, next(iter(alike), None))
            self._differentiated.update(() if number is None else [number])
            self._gradient = (key, number)
        return self._gradient[1]

    def _forward_call(self, inputs: Sequence[Any]) -> int | None:
        """A function's gradient is a function too, and is given tensors of that call."""
        given = set(map(id, inputs))
        calls = [
            number
            for number, each in reversed(list(enumerate(self.events)))
            if not isinstance(each.op, str) and private.is_for_a_tape(each.op)
        ]
        return next((k for k in calls if given & set(map(id, self.events[k].outputs))), None)

    def outcome(self, result: Any, error: Exception | None) -> Outcome:
        self.error = error
        with self.trouble:
            self._results = _tensors("result", result)
            returned = set(map(id, self._results.values()))
            losses = [each for each in self.losses if id(each) not in returned]
            self._results |= {f"loss{k or ''}": each for k, each in enumerate(losses)}
            self._results |= {} if self.written else _tensors("gradient", self.gradients)
        self._recipe = EagerRecipe(self, isinstance(self._mode, Profile))
        is_routine = isinstance(error, StopIteration | tf.errors.OutOfRangeError)
        return Outcome(result, self, self._recipe, error, is_routine, self.trouble.error)

    # The check.

    @cached_property
    def _after(self) -> dict[int, Array]:
        values = ((key, _value_of(handle)) for key, handle in self.written.items())
        return {key: value for key, value in values if value is not None}

    @cached_property
    def _result_values(self) -> dict[str, Array]:
        return {name: to_array(x) for name, x in self._results.items() if is_readable(x)}

    def suspects(self) -> Faults:
        found = dict(faults_in(self._result_values))
        if not all_finite(self._after.values()):
            names = variable_names(self.written.values(), ())
            for key, value in self._after.items():  # one by one, since names may repeat
                found |= faults_in({names[key]: value})
        for each in (x for x in self.events if isinstance(x.op, str) and x.forward is None):
            dtype = each.outputs[-1].dtype if each.outputs else tf.float32
            given = (
                to_array(x) for x in each.inputs if private.is_eager_tensor(x) and is_readable(x)
            )
            if may_hide_a_fault(_meaning(each.op), dtype.is_floating or dtype.is_complex, given):
                found.setdefault(each.name, UNCERTAIN)
        return found

    def all_finite(self) -> bool:
        if not all(isinstance(each.op, str) for each in self.events):
            return False
        seen = {id(x): x for each in self.events for x in (*each.inputs, *each.outputs)}
        floats = (x for x in seen.values() if private.is_eager_tensor(x) and is_readable(x))
        return all_finite([*map(to_array, floats), *self._after.values()])

    def watched(self) -> Mapping[str, Array]:
        found = {name: each for name, each in self._result_values.items() if each.size == 1}
        if self._mode.watch:
            found |= self._mode.watched_in(self._recipe.run(thorough=False))
        return found

    # What a replay needs.

    @cached_property
    def plan(self) -> "_StepPlan":
        return _StepPlan(self.events, self._call.tensors, self._results)

    def feeds(self) -> Mapping[str, Array]:
        feeds = self._call.feeds()
        return {name: each for name, each in feeds.items() if name in self.plan.known}

    def position(self) -> keras.Position:
        return self._position

    def sources(self) -> Mapping[str, pipelines.Source]:
        return pipelines.sources_of(self.plan.outside, sys._getframe())

    def evidence(self) -> Evidence:
        names = self.plan.variable_names
        before = {names[k]: x for k, x in self._before.items() if k in names and x is not None}
        return Evidence(
            known=self.plan.known,
            before={name: to_array(each) for name, each in before.items()},
            after={names[key]: each for key, each in self._after.items() if key in names},
        )


def _value_of(handle: Any) -> Array | None:
    kind = private.variable_type(handle)
    return kind and value_of(handle, kind[0])


class _StepPlan(Plan):
    def __init__(
        self, events: Sequence[Event], arguments: Mapping[str, Any], results: Mapping[str, Any]
    ) -> None:
        outline = self._outline = Outline()
        self.known: dict[str, Any] = {}
        self.outside: dict[str, Any] = {}
        self.variable_names: dict[int, str] = {}
        self._layers: dict[Any, Layer] = {}
        self._symbols: dict[int, Any] = {}
        self._original_lines = private.original_lines()
        handles = {id(x): x for each in events for x in each.inputs if private.variable_type(x)}
        self._variables = variable_names(handles.values(), ())
        for name, tensor in arguments.items():
            self._symbol(tensor, name)
        ops: list[Any] = []
        stateful: list[Any] = []
        for event in events:
            forward = None if event.forward is None else ops[event.forward]
            ops.append(self._op(event, forward, stateful[-1:]))
            stateful += ops[-1:] * is_stateful(ops[-1])
        fetched = outline.results((name, self._symbol(each)) for name, each in results.items())
        super().__init__(outline.program(fetched, ops), [x.name for x in fetched] or ["step"])

    @cached_property
    def graph(self) -> Graph:
        return self._outline.described(self.program, self._layers)

    def _symbol(self, tensor: Any, argument: str = "") -> Any:
        if id(tensor) not in self._symbols:
            variable = self._variables.get(id(tensor))
            symbol = self._outline.given(argument or "tensor", tensor, variable, bool(argument))
            self._symbols[id(tensor)] = symbol
            if symbol.op.type == "VarHandleOp":
                self.variable_names[id(tensor)] = symbol.op.name
            else:
                self.known[symbol.name] = self.outside[symbol.op.name] = tensor
        return self._symbols[id(tensor)]

    def _original(self, place: Frame) -> Frame:
        """AutoGraph rewrites the function of a `tf.map_fn`, say, even if it then runs eagerly."""
        original = self._original_lines.get((place.file, place.line))
        return stacks.frame(*original) if original else place

    def _op(self, event: Event, forward: Any, after: Sequence[Any]) -> Any:
        outline, stack = self._outline, tuple(map(self._original, event.stack.stack()))
        count = len(outline.fed)
        inputs = list(map(self._symbol, event.inputs))
        outline.stacks.update((each.op, stack) for each in outline.fed[count:])
        with private.building(outline.graph, forward, after):
            if isinstance(event.op, str):
                op = private.add_op(event.op, inputs, event.attrs, op_name(event.name))
            else:
                op = private.call_in_graph(event.op, inputs, outline.graph)
        outline.stacks[op] = stack
        if event.layer:
            self._layers[op] = event.layer
        for symbol, tensor in zip(op.outputs, event.outputs, strict=False):
            if op.type != "VarHandleOp" and id(tensor) not in self._variables:
                self._symbols[id(tensor)], self.known[symbol.name] = symbol, tensor
        return op
