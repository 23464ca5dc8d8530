"""What can be told of an eager step without a replay."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.needs import Level
from graphdbg.backends.outcome import Reading, Role, Suspect, Update, suspects_from
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.outline import VariableNames
from graphdbg.backends.tensorflow.graph.training import is_a_scale
from graphdbg.backends.tensorflow.intercept.eager.step import EagerStep, tensors_in
from graphdbg.backends.tensorflow.tensors import (
    are_finite,
    arrays_of,
    faults_among,
    scalars_among,
    value_of,
)
from graphdbg.model.history import GRADIENT_NORM, LOSS
from graphdbg.model.values import Array, is_finite, widened


class AcrossSteps:
    """What one step leaves to the next."""

    def __init__(self) -> None:
        self.names = VariableNames()
        self.always_updates: bool | None = None
        """Whether each healthy step that took gradients has applied them. None before the first."""
        self.has_had_a_good_trial = self.has_a_bad_trial = False
        self.has_fed_on_a_fault = False
        """A bad trial has given its NaN to another, and no test of the program's has met it yet."""
        self.has_rejected = self.tests_its_trials = False
        """A test has met a trial's NaN; and a good trial has followed."""


class EagerCheck:
    def __init__(self, step: EagerStep, across: AcrossSteps) -> None:
        self._step, self._across = step, across
        self.scale = step.first_scale
        self.dead_ends: list[Any] = []
        """The bad tensors of an update that was lost."""

    def read(self, is_last: bool) -> Reading:
        step, needs = self._step, self._step.needs
        updates = list(self._updates()) if not step.trouble.error else []
        is_lost = any(each.is_lost for each in updates)
        if is_lost:
            gradients = [x for x in self._gradients if not are_finite([x])]
            self.dead_ends = gradients or step.rejected
        return Reading(
            suspects=list(self._suspects(is_lost)) if needs.check else (),
            all_finite=needs.check is Level.ALL and self._is_all_finite(),
            values=scalars_among(step.results.items()) | self._loss_and_norm(is_lost),
            lacks_watched=bool(needs.watch),
            updates=updates,
            model=step.first_source,
        )

    @cached_property
    def _gradients(self) -> list[Any]:
        return list(tensors_in("", self._step.gradients).values())

    def _suspects(self, is_lost: bool) -> Iterator[Suspect]:
        step = self._step
        for each in suspects_from(faults_among(step.results.items()), Role.RESULT):
            if not each.name.startswith("gradient"):
                yield each
            elif not (is_lost and self.scale):  # a scaler expects its gradients to overflow
                yield each._replace(role=Role.GRADIENT)
        for serial, counts in faults_among(step.tensors_of(step.log.written)).items():
            yield Suspect(step.variable_names[serial], Role.STATE, counts)
        for name in dict.fromkeys(step.hiding):
            yield Suspect(name, Role.HIDING_PLACE)

    def _is_all_finite(self) -> bool:
        step = self._step
        if not all(isinstance(each.op, str) for each in step.log.events):
            return False
        after = (value for _, value in step.state_after())
        return all(map(is_finite, chain(arrays_of(step.log.values.values()), after)))

    def _loss_and_norm(self, is_lost: bool) -> dict[str, Array]:
        """What the tapes were given and gave, without a loss scaler's factor."""
        step, scale = self._step, self.scale or 1.0
        losses = enumerate(arrays_of(step.losses))
        found = {f"{LOSS}{k or ''}": x.item() / scale for k, x in losses if x.size == 1}
        if step.gradients and step.needs.gradient_norms:
            parts = (getattr(x, "values", x) for x in tf.nest.flatten(step.gradients))
            squares = sum(abs(complex(np.vdot(x, x))) for x in map(widened, arrays_of(parts)))
            found[GRADIENT_NORM] = math.inf if is_lost else math.sqrt(squares) / scale
        return {name: np.array(each) for name, each in found.items()}

    def _updates(self) -> Iterator[Update]:
        step = self._step
        scales = {k: x for k, x in step.handles.items() if is_a_scale(private.name_on(x))}
        if scales:
            for serial, handle in scales.items():
                yield from self._of_a_scaler(serial, handle)
        elif step.first_scale:
            yield Update(not are_finite(self._gradients), step.first_scale)
        elif step.has_differentiated and step.first_source is None and not step.log.written:
            yield from self._of_a_trial()
        elif step.has_differentiated:
            yield Update(False)  # ends a streak of losses that were never differentiated
            yield self._of_the_program()
        elif step.losses or step.rejected:
            yield Update(True)

    def _of_a_scaler(self, serial: int, handle: Any) -> Iterator[Update]:
        """A scaler lowers its scale when it skips an update, unless that is as low as it goes."""
        step, log = self._step, self._step.log
        now = value_of(handle, private.variable_type(handle)[0])  # type: ignore[index]
        reads = (x for x in log.events if x.op == "ReadVariableOp" and x.inputs[0] == serial)
        first_read = next((log.values.get(x.outputs[0]) for x in reads), None)
        before = next(x for x in (log.before.get(serial), first_read, now, 1.0) if x is not None)
        if now is None or now.shape.num_elements() != 1:
            return
        scale = self.scale = float(before)
        is_decided = serial in log.written or log.has_updated or bool(step.rejected)
        if not is_decided:  # a later step adds these gradients to others, and tests them
            is_lost = not are_finite(self._gradients)
        elif now == scale <= 1 and serial in log.written:
            is_lost = bool(step.rejected) or not are_finite(self._gradients)
        else:
            is_lost = bool(now < scale)
        yield Update(is_lost, scale, (serial, is_decided))

    def _of_the_program(self) -> Update:
        """The update that the program itself made or skipped. Its test may be unseen, in NumPy."""
        step, across = self._step, self._across
        is_lost = bool(step.rejected)
        if step.log.has_updated:
            across.always_updates = across.always_updates is not False
        elif not is_lost:
            is_bad = not are_finite([*step.losses, *self._gradients])
            is_lost = is_bad and bool(across.always_updates)
            if not is_bad:
                across.always_updates = False
        return Update(is_lost, owner=step.first_source)

    def _of_a_trial(self) -> Iterator[Update]:
        """What is differentiated by no variable is a sampler's position, or an attack's input.

        A test may come only some steps later, as at the end of a Hamiltonian trajectory.
        """
        step, across = self._step, self._across
        if not step.rejected and are_finite([*step.losses, *self._gradients]):
            across.tests_its_trials, across.has_a_bad_trial = across.has_rejected, False
            across.has_had_a_good_trial = True
            if not across.has_fed_on_a_fault:
                yield Update(False)
            return
        is_fed_on = across.has_a_bad_trial and not are_finite(step.sources)
        is_tested = bool(step.rejected or step.hiding)
        across.has_fed_on_a_fault = (across.has_fed_on_a_fault or is_fed_on) and not is_tested
        across.has_a_bad_trial, across.has_rejected = True, across.has_rejected or is_tested
        is_seen = across.tests_its_trials or (step.rejected and across.has_had_a_good_trial)
        if step.rejected or step.is_in_a_loop:
            yield Update(True, is_trial=True, is_presumed=not is_seen)
