"""A step of eager ops. Their tensors never change, so keeping them is all the capture."""

import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import takewhile
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.modes import Mode, Profile
from graphdbg.backends.protocol import UNCERTAIN, Faults, Outcome, Trouble
from graphdbg.backends.rules.hidden_nans import element_of_dtype, may_hide_a_fault
from graphdbg.backends.shared import keras
from graphdbg.backends.shared.scaling import Streak
from graphdbg.backends.shared.stacks import NotedStack
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.scaling import is_a_scale, worst
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.outline import VariableNames, named_leaves, op_name
from graphdbg.backends.tensorflow.graph.step_plan import Event, StepPlan
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.intercept import patches
from graphdbg.backends.tensorflow.ops import meaning_of
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.backends.tensorflow.replay.kernels import is_readable, to_array, value_of
from graphdbg.backends.tensorflow.replay.recipe import EagerRecipe
from graphdbg.model.graph import Node
from graphdbg.model.history import GRADIENT_NORM, LOSS
from graphdbg.model.ops import Op
from graphdbg.model.run import Skipped
from graphdbg.model.values import Array, all_finite, faults_in

_MOST_FRAMES_TO_A_GRADIENT = 16
_MOST_NAMES = 3
_FROM_OUTSIDE = (
    "The step took {} from outside: from NumPy, or from ops that ran before it began. To see "
    "those ops, put them in one function with the step, and pass that through graphdbg.guard()."
)


@cache
def _meaning(op_type: str) -> Op:
    return meaning_of(Node("", op_type)).op


def _tensors(name: str, structure: Any) -> dict[str, Any]:
    leaves = named_leaves(name, structure)
    return {name: each for name, each in leaves if private.is_eager_tensor(each)}


def _values(tensors: Iterable[Any]) -> Iterable[Array]:
    return (to_array(x) for x in tensors if private.is_eager_tensor(x) and is_readable(x))


def _wide(array: Array) -> Array:
    return array.astype(np.float32) if array.itemsize < 4 else array


def _as_feeds(tensors: Mapping[str, Any]) -> dict[str, Array]:
    return {f"{op_name(name)}:0": to_array(x) for name, x in tensors.items() if is_readable(x)}


class AcrossSteps:
    """What one step leaves to the next."""

    def __init__(self) -> None:
        self.names = VariableNames()
        self.streaks: dict[tuple[str, bool], Streak] = defaultdict(Streak)
        """By a loss scale's name, and by whether the step itself tests its gradients."""
        self.has_overflowed = False
        """Whether a step has left scaled gradients that are not finite for a later one to test."""


class EagerCall:
    def __init__(self, name: str, given: Mapping[str, Any]) -> None:
        self.arguments = (name, given)
        self.tensors = {k: x for key, item in given.items() for k, x in _tensors(key, item).items()}

    def fetch_names(self) -> Sequence[str]:
        return [self.arguments[0]]

    def feeds(self) -> Mapping[str, Array]:
        return _as_feeds(self.tensors)


class FoundCall(EagerCall):
    """A step that the program has not marked."""

    def __init__(self, give_way: Callable[[Exception | None], None]) -> None:
        super().__init__("step", {})
        self.give_way = give_way


class EagerStep:
    def __init__(self, call: EagerCall, mode: Mode, memory: AcrossSteps) -> None:
        self._call, self._mode, self._memory = call, mode, memory
        self.events: list[Event] = []
        self.losses: list[Any] = []
        self.gradients: list[Any] = []
        self.outputs: list[Any] = []
        """Of the functions and layers that were called outside any tape."""
        self.lead_in: list[Event] = []
        """What ran just before the step, and may have prepared its data."""
        self.first_scale: float | None = None
        """Of a loss scaler that has no variables yet."""
        self.written: dict[int, Any] = {}
        """Handles, by id."""
        self.error: Exception | None = None
        self.skipped: Skipped | None = None
        self._scale: float | None = None
        self.complete: object = None
        self.trouble = Trouble()
        self._position = keras.position_at(sys._getframe(), is_finished=False)
        self._batch = tf_data.latest_batch()  # the next has come by the time of the check
        self._made: set[int] = set()
        self._of_the_tape: set[int] = set()
        """What was made under a tape or for a gradient, and all that is computed from that."""
        self._before: dict[int, Any] = {}
        self._results: dict[str, Any] = {}
        self._differentiated: set[int] = set()
        self._looks_at_skips = True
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
        if patches.thread.gradients or private.is_taping() or self.goes_on_with(inputs):
            self._of_the_tape.update(id(each) for each in outputs if each.dtype != tf.resource)
        forward = None
        if patches.thread.gradients:
            forward = self._forward(frame) if isinstance(op, str) else self._forward_call(inputs)
        scope = (
            private.eager_scope()
            if forward is None
            else f"gradient_tape/{self.events[forward].name}/"
        )
        title = scope + (name or (op if isinstance(op, str) else "call")).rpartition("/")[2]
        stack, layer, replica = NotedStack(frame), patches.thread.layer, private.replica_number()
        self.events.append(Event(op, inputs, attrs, outputs, title, stack, layer, forward, replica))

    def goes_on_with(self, tensors: Sequence[Any]) -> bool:
        """Whether what is given these belongs to the step, as its update does."""
        return not self._of_the_tape.isdisjoint(map(id, tensors))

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
            self._take_in_the_lead()
            self._results = _tensors("result", result)
            returned = set(map(id, self._results.values()))
            losses = [each for each in self.losses if id(each) not in returned]
            self._results |= {f"loss{k or ''}": each for k, each in enumerate(losses)}
            self._results |= self._loose_ends()
            self._follow_scalers()
        recipe = EagerRecipe(self, isinstance(self._mode, Profile))
        self._recipe: EagerRecipe = weakref.proxy(recipe)  # a cycle would keep all the tensors
        is_routine = isinstance(error, StopIteration | tf.errors.OutOfRangeError)
        return Outcome(result, self, recipe, error, is_routine, self.trouble.error)

    def tail(self) -> list[Event]:
        """The ops after the last update or gradient that use no state."""
        found = takewhile(
            lambda x: isinstance(x.op, str) and x.forward is None and not x.may_write,
            reversed(self.events),
        )
        return [x for x in found if all(each.dtype != tf.resource for each in x.inputs)][::-1]

    def _take_in_the_lead(self) -> None:
        """Those earlier ops that have handed this step a fault become a part of it."""
        lead_in, self.lead_in = self.lead_in, []
        given = {id(x) for each in self.events for x in each.inputs} if lead_in else set()
        handed = (x for each in lead_in for x in each.outputs if id(x) in given)
        wanted = {id(each) for each in handed if not all_finite(_values([each]))}
        taken = []
        for each in reversed(lead_in) if wanted else ():
            if not wanted.isdisjoint(map(id, each.outputs)):
                taken.append(each)
                wanted.update(map(id, each.inputs))
        if shift := len(taken):
            self.events = taken[::-1] + [
                each if each.forward is None else each._replace(forward=each.forward + shift)
                for each in self.events
            ]

    def _loose_ends(self) -> dict[str, Any]:
        """The gradients and outputs that reach no variable and no result, and are not tested.

        The program may add them up itself, say, or update its weights in NumPy.
        """
        ends = _tensors("gradient", self.gradients) | _tensors("output", self.outputs)
        reached = set(map(id, self._results.values()))
        for each in reversed(self.events) if ends else ():
            is_a_test = isinstance(each.op, str) and _meaning(each.op).name == "is_bad"
            if is_a_test or each.may_write or not reached.isdisjoint(map(id, each.outputs)):
                reached.update(map(id, each.inputs))
        return {name: each for name, each in ends.items() if id(each) not in reached}

    # Loss scalers.

    def _follow_scalers(self) -> None:
        memory = self._memory
        scales = [each for each in self._handles.values() if is_a_scale(private.name_on(each))]
        if not scales and self.first_scale is None:
            return
        tested = [each.inputs[0] for each in self.events if each.op == "IsFinite"]
        is_decided = bool(tested) or any(id(each) in self.written for each in scales)
        gradients = tested or list(_tensors("gradient", self.gradients).values())
        if scales:
            self.skipped = worst(self._follow(each, is_decided, gradients) for each in scales)
        elif self.first_scale and not all_finite(_values(gradients)):
            self.skipped = Skipped(self.first_scale, 1)
        # An earlier step's overflow was judged there, and here would pass for bad data.
        self._looks_at_skips = not memory.has_overflowed
        memory.has_overflowed = not is_decided and bool(memory.has_overflowed or self.skipped)

    def _follow(self, handle: Any, is_decided: bool, gradients: Sequence[Any]) -> Skipped | None:
        """A scaler lowers its scale when it skips an update, unless that is as low as it goes."""
        reads = (x for x in self.events if x.op == "ReadVariableOp" and x.inputs[0] is handle)
        now = _value_of(handle)
        before = self._before.get(id(handle), next((x.outputs[0] for x in reads), now))
        if now is None or before is None or now.size != 1:
            return None
        scale = self._scale = float(before)
        is_lowest = id(handle) in self.written and now == scale <= 1
        is_sound = now >= scale if is_decided and not is_lowest else all_finite(_values(gradients))
        name = self._memory.names.of([handle])[id(handle)]
        return self._memory.streaks[name, is_decided].skipped(scale, [bool(is_sound)])

    # The check.

    @cached_property
    def _handles(self) -> dict[int, Any]:
        """Of the variables, by id, in the order of their first use."""
        given = {id(x): x for each in self.events for x in each.inputs}
        return {key: each for key, each in given.items() if private.variable_type(each)}

    @cached_property
    def _names(self) -> dict[int, str]:
        return self._memory.names.of(list((self._handles | self.written).values()))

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
            found |= faults_in({self._names[key]: each for key, each in self._after.items()})
        if self.skipped and self.skipped.needs_a_look and self._looks_at_skips:
            found["LossScaleOptimizer"] = UNCERTAIN
        for each in (x for x in self.events if isinstance(x.op, str) and x.forward is None):
            dtype = each.outputs[-1].dtype if each.outputs else tf.float32
            given = _values(each.inputs)
            if may_hide_a_fault(_meaning(each.op), element_of_dtype(dtype.name), given):
                found.setdefault(each.name, UNCERTAIN)
        return found

    def all_finite(self) -> bool:
        if not all(isinstance(each.op, str) for each in self.events):
            return False
        seen = {id(x): x for each in self.events for x in (*each.inputs, *each.outputs)}
        return all_finite([*_values(seen.values()), *self._after.values()])

    def watched(self) -> Mapping[str, Array]:
        found = {name: each for name, each in self._result_values.items() if each.size == 1}
        found |= self._loss_and_norm()
        if self._mode.watch:
            found |= self._mode.watched_in(self._recipe.run(thorough=False))
        return found

    def _loss_and_norm(self) -> dict[str, Array]:
        """What the tapes were given and gave, without a loss scaler's factor."""
        scale = self._scale or self.first_scale or 1.0
        losses = enumerate(_values(self.losses))
        found = {f"{LOSS}{k or ''}": x.item() / scale for k, x in losses if x.size == 1}
        if self.gradients and self._mode.measures_all:
            parts = (getattr(x, "values", x) for x in tf.nest.flatten(self.gradients))
            squares = sum(abs(complex(np.vdot(x, x))) for x in map(_wide, _values(parts)))
            found[GRADIENT_NORM] = math.inf if self.skipped else math.sqrt(squares) / scale
        return {name: np.array(each) for name, each in found.items()}

    # What a replay needs.

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        """With the batch that the step has used, though it was not passed."""
        used = {id(x) for each in self.events for x in each.inputs}
        used -= set(map(id, self._call.tensors.values()))
        batch = _tensors("batch", self._batch.tensors)
        return {name: x for name, x in batch.items() if id(x) in used} | self._call.tensors

    @cached_property
    def plan(self) -> StepPlan:
        return StepPlan(self.events, self._arguments, self._results, self._names)

    def feeds(self) -> Mapping[str, Array]:
        feeds = _as_feeds(self._arguments)
        return {name: each for name, each in feeds.items() if name in self.plan.known}

    def position(self) -> keras.Position:
        return self._position

    def notes(self) -> tuple[str, ...]:
        """A scalar, or -inf alone, is more likely a real constant."""
        given = set(map(id, self._arguments.values()))
        others = {k: x for k, x in self.plan.outside.items() if id(x) not in given and x.shape.rank}
        faults = faults_in(_as_feeds(others))
        names = [name for name, each in faults.items() if each.total > each.negative_inf]
        return (_FROM_OUTSIDE.format(", ".join(names[:_MOST_NAMES])),) if names else ()

    def sources(self) -> Mapping[str, tf_data.Source]:
        return tf_data.sources_of(self.plan.outside, sys._getframe(), self._batch)

    def evidence(self) -> KeptValues:
        names = self.plan.variable_names
        before = {names[k]: x for k, x in self._before.items() if k in names and x is not None}
        return KeptValues(
            known=self.plan.known,
            before={name: to_array(each) for name, each in before.items()},
            after={names[key]: each for key, each in self._after.items() if key in names},
        )


def _value_of(handle: Any) -> Array | None:
    kind = private.variable_type(handle)
    return kind and value_of(handle, kind[0])
