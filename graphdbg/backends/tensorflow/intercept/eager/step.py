"""One step of eager ops: what it was given, what it made, and how to replay it."""

import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from types import FrameType
from typing import Any

import tensorflow as tf

from graphdbg.backends.execution import Trouble
from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.rules.hidden_nans import element_of_dtype, may_hide_a_fault
from graphdbg.backends.shared import keras, stacks
from graphdbg.backends.shared.result_use import result_use
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.outline import VariableNames, named_leaves, op_name
from graphdbg.backends.tensorflow.graph.step_plan import LoggedOp, StepPlan
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.intercept import patches
from graphdbg.backends.tensorflow.intercept.eager.op_log import OpLog
from graphdbg.backends.tensorflow.ops import meaning_of
from graphdbg.backends.tensorflow.private import serial_of
from graphdbg.backends.tensorflow.tensors import (
    are_finite,
    arrays_of,
    faults_among,
    is_readable,
    to_array,
    value_of,
    view_of,
)
from graphdbg.model.graph import Node, Owner
from graphdbg.model.ops import Op
from graphdbg.model.values import Array

_MOST_KEYS = 64


@cache
def _meaning(op_type: str) -> Op:
    return meaning_of(Node("", op_type)).op


def _is_one_number(tensor: Any) -> bool:
    return bool(tensor.shape.num_elements() == 1)


def tensors_in(name: str, structure: Any) -> dict[str, Any]:
    leaves = named_leaves(name, structure)
    return {name: each for name, each in leaves if private.is_eager_tensor(each)}


def as_feeds(tensors: Mapping[str, Any]) -> dict[str, Array]:
    return {f"{op_name(name)}:0": to_array(x) for name, x in tensors.items() if is_readable(x)}


def _is_in_a_loop() -> bool:
    """Whether a Python loop is running, or a `tf.while_loop`, which runs eagerly as one."""
    functions = (each.f_code.co_name for each, _ in traceback.walk_stack(None))
    return result_use().loop is not None or "while_loop" in functions


def _tensors_by_their_names() -> dict[int, str]:
    """By serial number, the local variables of the code that begins a step, and their items."""
    frames = (each for each, _ in traceback.walk_stack(None))
    frame = next(
        (x for x in frames if stacks.owner_of(x.f_code.co_filename) is not Owner.FRAMEWORK), None
    )
    found = {}
    known = stacks.locals_of(frame) if frame else {}
    for name, value in known.items():
        if private.is_eager_tensor(value):
            found[serial_of(value)] = name
        elif type(value) is dict and len(value) <= _MOST_KEYS:
            found |= {
                serial_of(x): f"{name}.{k}" for k, x in value.items() if private.is_eager_tensor(x)
            }
    return found


class EagerCall:
    def __init__(self, name: str, given: Mapping[str, Any]) -> None:
        self.name = name
        self.tensors = {k: x for key in given for k, x in tensors_in(key, given[key]).items()}

    def fetch_names(self) -> Sequence[str]:
        return [self.name]

    def feeds(self) -> Mapping[str, Array]:
        return as_feeds(self.tensors)


class FoundCall(EagerCall):
    """A step that the program has not marked."""

    def __init__(self, give_way: Callable[[Exception | None], None]) -> None:
        super().__init__("step", {})
        self.give_way = give_way


class EagerStep:
    def __init__(self, call: EagerCall, needs: Needs, names: VariableNames) -> None:
        self.call, self.needs, self._names = call, needs, names
        self.log = OpLog(call.tensors.values(), keeps_all=needs.keep or needs.check is Level.ALL)
        self.trouble = Trouble()
        self.is_over = False
        self.losses: list[Any] = []
        self.gradients: list[Any] = []
        self.sources: list[Any] = []
        """The tensors that it differentiated by."""
        self.weights: list[Any] = []
        """The variables that it differentiated by."""
        self.has_differentiated = self.is_in_a_loop = False
        self.first_source: int | None = None
        """The serial number of the first weight that it differentiated by."""
        self.outputs: list[Any] = []
        """Of the functions and layers that were called outside any tape."""
        self.lead_in: tuple[list[LoggedOp], dict[int, Any]] = ([], {})
        """What ran just before the step, and may have prepared its data."""
        self.first_scale: float | None = None
        """Of a loss scaler that has no variables yet."""
        self.hiding: list[str] = []
        """The ops that may have made an ordinary number of a fault."""
        self.rejected: list[Any] = []
        """The losses and gradients that the program has tested, and found not finite."""
        self.results: dict[str, Any] = {}
        self.position = keras.position_at(sys._getframe(), is_finished=False)
        self.batch = tf_data.latest_batch()  # the next one has come by the time of the check
        self._names_in_the_program = _tensors_by_their_names()
        self._tested: set[int] = set()
        self._last_scalar: Any = None

    def note(
        self, op: Any, inputs: Any, attrs: Any, outputs: Any, name: str | None, frame: FrameType
    ) -> None:
        # The lists are the program's own, and a TensorArray empties its list as it is read.
        inputs, outputs = tuple(inputs), tuple(outputs or ())
        self.log.note(op, inputs, attrs, outputs, name, frame)
        if not outputs or patches.thread.is_differentiating:
            return
        first, is_taping = outputs[0], private.is_taping()
        if is_taping and first.dtype.is_floating and not first.shape.rank:
            self._last_scalar = first
        if not isinstance(op, str):
            return
        meaning = _meaning(op)
        if meaning.name == "is_bad" and not is_taping and self.log.goes_on_with(inputs):
            self._tested.add(serial_of(inputs[0]))
            if (first.numpy() != (op == "IsFinite")).any():
                self.rejected.append(inputs[0])
        elif self.needs.check and (meaning.decides or meaning.divisor):
            given = inputs if meaning.decides else filter(_is_one_number, inputs[-1:])
            element = element_of_dtype(outputs[-1].dtype.name)
            if may_hide_a_fault(meaning, element, arrays_of(given)):
                self.hiding.append(self.log.events[-1].name)

    def note_reduction(self, reduce_op: Any, given: Any, result: Any) -> None:
        """Collectives run on threads that no callback hears, so the sum is made again here."""
        per_replica = tf.distribute.DistributedValues
        terms, copies = (x.values if isinstance(x, per_replica) else [x] for x in (given, result))
        is_sparse = all(isinstance(each, tf.IndexedSlices) for each in (*terms, *copies))
        if is_sparse:
            terms, copies = ([each.values for each in group] for group in (terms, copies))
        is_eager = all(map(private.is_eager_tensor, (*terms, *copies)))
        if not (is_eager and terms[0].dtype.is_floating) or self.log.has_made_any_of(copies):
            return
        total = tf.concat(terms, 0, "all_gather") if is_sparse else tf.add_n(terms, "all_reduce")
        total = total / len(terms) if str(reduce_op).upper().endswith("MEAN") else total
        for each in copies:
            self.note("Identity", [total], ("T", total.dtype), [each], None, sys._getframe())

    def note_gradient(self, target: Any, sources: Any, gradients: Any) -> None:
        self.has_differentiated = True
        if private.is_taping():  # it is a part of the loss, such as a penalty
            return
        self.losses += filter(private.is_eager_tensor, tf.nest.flatten(target))
        self.gradients.append(gradients)
        self.log.of_gradients.update(map(serial_of, tensors_in("", gradients).values()))
        sources = tf.nest.flatten(sources)
        self.sources += filter(private.is_eager_tensor, sources)
        self.weights += (each for each in sources if not private.is_eager_tensor(each))
        self.is_in_a_loop = bool(self.sources) and _is_in_a_loop()
        handle = private.handle_of(next(iter(sources), None))
        if self.first_source is None and private.is_eager_tensor(handle):
            self.first_source = serial_of(handle)
        needs = self.needs
        is_only_guarded = needs.exact and not (needs.waits or needs.keep or needs.gradient_norms)
        may_spare = is_only_guarded and not self.hiding and self.log.holds_large_weights()
        if may_spare and not faults_among(tensors_in("", [target, gradients]).items()):
            self.log.spare_the_weights()

    @property
    def dropped_loss(self) -> Any:
        """The last scalar of a tape that was never differentiated, if it is not finite."""
        scalar = None if self.has_differentiated else self._last_scalar
        return None if are_finite([scalar]) else scalar

    def finish(self, result: Any, has_failed: bool) -> None:
        self._take_in_the_lead()
        self.results = tensors_in("result", result)
        returned = set(map(serial_of, self.results.values()))
        if isinstance(self.call, FoundCall) and not has_failed and self.dropped_loss is not None:
            self.losses.append(self.dropped_loss)
        losses = [each for each in self.losses if serial_of(each) not in returned]
        self.results |= {f"loss{k or ''}": each for k, each in enumerate(losses)}
        self.results |= self._loose_ends()

    def _take_in_the_lead(self) -> None:
        """Those earlier ops that have handed this step a fault become a part of it."""
        (events, values), self.lead_in = self.lead_in, ([], {})
        held = self.log.values
        handed = (serial for each in events for serial in each.outputs if serial in held)
        wanted = {serial for serial in handed if not are_finite([held[serial]])}
        taken = []
        for each in reversed(events):
            if not wanted.isdisjoint(each.outputs):
                taken.append(each)
                wanted.update(each.inputs)
        if taken:
            self.log.put_first(taken[::-1], values)

    def _loose_ends(self) -> dict[str, Any]:
        """The gradients and outputs that reach no variable and no result, and are not tested.

        The program may add them up itself, say, or update its weights in NumPy.
        """
        ends = tensors_in("gradient", self.gradients) | tensors_in("output", self.outputs)
        if not ends:
            return {}
        reached = self._tested.union(map(serial_of, self.results.values()))
        for each in reversed(self.log.events):
            if not reached.isdisjoint(each.outputs) or each.may_write:
                reached.update(each.inputs)
        return {name: each for name, each in ends.items() if serial_of(each) not in reached}

    @cached_property
    def handles(self) -> dict[int, Any]:
        """The variables' handles, by serial number, in the order of their first use."""
        held = self.log.values.items()
        return {key: x for key, x in held if x.dtype == tf.resource and private.variable_type(x)}

    @cached_property
    def variable_names(self) -> dict[int, str]:
        return self._names.of(list((self.handles | self.log.written).values()))

    def state_after(self) -> Iterable[tuple[int, Array]]:
        return self.values_of(self.log.written)

    def values_of(self, variables: Iterable[int]) -> Iterable[tuple[int, Array]]:
        return ((serial, view_of(each)) for serial, each in self.tensors_of(variables))

    def tensors_of(self, variables: Iterable[int]) -> Iterable[tuple[int, Any]]:
        """Each variable's value with its handle's number. One at a time, as each may be a copy."""
        for serial in variables:
            handle = self.log.written.get(serial, self.log.values.get(serial))
            kind = private.variable_type(handle)
            if kind and (value := value_of(handle, kind[0])) is not None:
                yield serial, value

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The call's tensors, and the batch that the step has used without being passed it."""
        used = self.log.values.keys() - map(serial_of, self.call.tensors.values())
        batch = tensors_in("batch", self.batch.tensors)
        return {name: x for name, x in batch.items() if serial_of(x) in used} | self.call.tensors

    @cached_property
    def plan(self) -> StepPlan:
        log = self.log
        names = self._names_in_the_program | self.variable_names
        plan = StepPlan(log.events, log.values, self.arguments, self.results, names)
        is_single = len(self.losses) == 1 and not self.losses[0].shape.rank
        plan.differentiated = plan.symbol_of(self.losses[0]) if is_single else None
        return plan
