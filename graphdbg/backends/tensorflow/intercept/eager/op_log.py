"""The ops that an eager step has run, and those of their tensors that are kept.

Eager tensors never change, so holding one is all the capture that it needs. Past a budget, only
what a replay could not compute is held: the step's inputs, random numbers, and the weights.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from types import FrameType
from typing import Any

import tensorflow as tf

from graphdbg.backends.shared.stacks import NotedStack
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph import op_types, variables
from graphdbg.backends.tensorflow.graph.step_plan import LoggedOp, may_write
from graphdbg.backends.tensorflow.intercept import patches
from graphdbg.backends.tensorflow.private import serial_of
from graphdbg.backends.tensorflow.tensors import value_of

SPARE_BYTES = 1 << 25
"""Of tensors that a replay could compute, and that are held to save it the work."""
_MOST_FRAMES_TO_A_GRADIENT = 16


@cache
def _can_be_repeated(op_type: str) -> bool:
    definition = private.op_definition(op_type)
    return not (definition is None or definition.is_stateful or op_types.CALLS_OUT.match(op_type))


class OpLog:
    """Tensors go by their serial numbers."""

    def __init__(self, given: Iterable[Any], keeps_all: bool) -> None:
        self.events: list[LoggedOp] = []
        self.values: dict[int, Any] = {serial_of(each): each for each in given}
        self.before: dict[int, Any] = {}
        """The variables' values from before the step, by handle."""
        self.written: dict[int, Any] = {}
        """The handles of the variables that the step wrote."""
        self.spared: set[int] = set()
        """Those whose earlier values were let go, so that the update need not copy them."""
        self.of_the_tape: set[int] = set()
        """What was made under a tape or for a gradient, and all that is computed from that."""
        self.of_gradients: set[int] = set()
        """The gradients that the program was given, and all that is computed from them."""
        self.has_updated = False
        self.held_bytes = 0
        """Of the tensors that must be held, but for the variables' earlier values."""
        self._spare_bytes = math.inf if keeps_all else SPARE_BYTES
        self._counts_all = keeps_all
        self._made: set[int] = set()
        self._undifferentiated: dict[str, list[int]] = {}
        """The numbers of the forward events, by op type."""
        self._gradient: tuple[object, int | None] = (None, None)
        """The running gradient function, and the number of its forward event."""

    def note(
        self, op: Any, inputs: Any, attrs: Any, outputs: Any, name: str | None, frame: FrameType
    ) -> None:
        """`op` is a type or a function. `frame` is the one that ran it."""
        if not self._made.issuperset(map(serial_of, inputs)):
            read = private.variables_read_for(frame, len(inputs))
            for variable, value in zip(read, inputs, strict=True):
                if variable is not None and value.dtype != tf.resource:
                    dtype = ("dtype", value.dtype)
                    self._add("ReadVariableOp", [variable.handle], dtype, [value], None, frame)
        self._add(op, inputs, attrs, outputs, name, frame)

    def _add(
        self, op: Any, inputs: Any, attrs: Any, outputs: Any, name: str | None, frame: FrameType
    ) -> None:
        given, made = tuple(map(serial_of, inputs)), tuple(map(serial_of, outputs))
        for serial, tensor in zip(given, inputs, strict=True):
            if serial not in self._made and serial not in self.values:
                self._hold(tensor)
        is_backward, is_an_op = patches.thread.is_differentiating, isinstance(op, str)
        forward = None
        if is_backward:
            forward = self._forward_op(frame) if is_an_op else self._forward_call(given)
        scope = private.eager_scope()
        if forward is not None:
            scope = f"gradient_tape/{self.events[forward].name}/"
        title = scope + (name or (op if is_an_op else "call")).rpartition("/")[2]
        stack, layer, replica = NotedStack(frame), patches.thread.layer, private.replica_number()
        event = LoggedOp(op, given, attrs, made, title, stack, layer, forward, replica)
        self.events.append(event)
        if is_an_op and (forward is None or private.is_taping()):
            self._undifferentiated.setdefault(op, []).append(len(self.events) - 1)
        self._keep(op, inputs, outputs)
        self._made.update(made)

        if is_backward or private.is_taping() or not self.of_the_tape.isdisjoint(given):
            self.of_the_tape.update(serial_of(x) for x in outputs if x.dtype != tf.resource)
        if not self.of_gradients.isdisjoint(given):
            self.of_gradients.update(made)
            self.has_updated = self.has_updated or event.may_write
        if is_an_op and may_write(op):
            self.written.update((serial_of(x), x) for x in inputs if x.dtype == tf.resource)

    def _keep(self, op: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if op != "ReadVariableOp":
            is_repeatable = isinstance(op, str) and _can_be_repeated(op)
            keep = self._hold_if_spare if is_repeatable else self._hold
            for each in outputs:
                keep(each)
            return
        handle, (value,) = serial_of(inputs[0]), outputs
        is_first = not any(handle in each for each in (self.before, self.written, self.spared))
        # What is first read after the gradients is the optimizer's own, and large.
        is_for_the_update = bool(self.of_gradients) and not private.is_taping()
        if handle in self.before or is_for_the_update:
            self._hold_if_spare(value)
        elif is_first:
            self.values[serial_of(value)] = value
        else:
            self._hold(value)
        if is_first and serial_of(value) in self.values:
            self.before[handle] = value

    def _hold(self, tensor: Any) -> None:
        self.values[serial_of(tensor)] = tensor
        self.held_bytes += private.bytes_of(tensor)

    def _hold_if_spare(self, tensor: Any) -> None:
        size = private.bytes_of(tensor)
        if self._counts_all:
            self._hold(tensor)
        elif size <= self._spare_bytes or size <= 16:  # a scalar costs less than its event
            self._spare_bytes -= size
            self.values[serial_of(tensor)] = tensor

    def holds_large_weights(self) -> bool:
        held = (each for each in self.before.values() if each is not None)
        return sum(map(private.bytes_of, held)) > variables.MOST_COPIED_BYTES

    def spare_the_weights(self) -> None:
        """Lets go of the weights' earlier values, once the gradients are known to be finite."""
        self._gradient = (None, None)  # its key holds the tensors of its op
        self.spared |= self.before.keys() - self.written.keys()
        self.before = {key: x for key, x in self.before.items() if key not in self.spared}
        for each in self.events:
            if each.op == "ReadVariableOp" and each.inputs[0] in self.spared:
                self.values.pop(each.outputs[0], None)

    def has_made_any_of(self, tensors: Iterable[Any]) -> bool:
        return not self._made.isdisjoint(map(serial_of, tensors))

    def goes_on_with(self, tensors: Iterable[Any]) -> bool:
        """Whether a call with these inputs belongs to the step, as its update does."""
        return not self.of_the_tape.isdisjoint(map(serial_of, tensors))

    def before_function(self, function: Any, arguments: Sequence[Any]) -> None:
        """Takes each of a function's variables as read and written, since its ops go unseen."""
        is_a_writer = may_write(function.name.decode())
        for handle in arguments:
            if kind := private.variable_type(handle):
                serial = serial_of(handle)
                if not any(serial in each for each in (self.before, self.written, self.spared)):
                    self.before[serial] = value_of(handle, kind[0])
                if is_a_writer:
                    self.written[serial] = handle

    def _forward_op(self, frame: FrameType) -> int | None:
        found = private.gradient_in_progress(frame, _MOST_FRAMES_TO_A_GRADIENT)
        if found is None:
            return None
        key, op_type, tensors = found
        if key is not self._gradient[0]:
            known = {serial_of(each) for each in tensors if private.is_eager_tensor(each)}
            alike = self._undifferentiated.get(op_type, [])
            places = (k for k in reversed(range(len(alike))) if self.events[alike[k]].uses(known))
            self._gradient = (key, alike.pop(next(places, -1)) if alike else None)
        return self._gradient[1]

    def _forward_call(self, given: Sequence[int]) -> int | None:
        """A function's gradient is a function too, and is given tensors of that call."""
        for number in reversed(range(len(self.events))):
            op, outputs = self.events[number].op, self.events[number].outputs
            if not isinstance(op, str) and private.is_for_a_tape(op) and set(given) & set(outputs):
                return number
        return None

    def tail(self) -> tuple[list[LoggedOp], dict[int, Any]]:
        """The ops after the last update or gradient that use no state, with their values."""
        last = takewhile(
            lambda x: isinstance(x.op, str) and x.forward is None and not x.may_write,
            reversed(self.events),
        )
        events, at_hand = [], set()
        for each in reversed(list(last)):
            kept = [self.values.get(x) for x in each.inputs if x not in at_hand]
            if all(x is not None and x.dtype != tf.resource for x in kept):
                events.append(each)
                at_hand.update(each.outputs)
        used = {serial for each in events for serial in (*each.inputs, *each.outputs)}
        return events, {serial: self.values[serial] for serial in used & self.values.keys()}

    def put_first(self, events: Sequence[LoggedOp], values: dict[int, Any]) -> None:
        """Puts earlier ops at the start of the log. The step must be over."""
        shift = len(events)
        moved = (
            x if x.forward is None else x._replace(forward=x.forward + shift) for x in self.events
        )
        self.events = [*events, *moved]
        self.values = values | self.values
