"""The values of a trace that `why` starts from, held against what the real step showed."""

import weakref
from typing import Any

from graphdbg.backends.rules.reconcile import Agreement, verdict
from graphdbg.backends.torch import measuring, tensors
from graphdbg.backends.torch.check.candidates import (
    UNCERTAIN_PURPOSES,
    Candidate,
    OptimizerStep,
    Purpose,
)
from graphdbg.backends.torch.check.findings import Findings
from graphdbg.backends.torch.check.hidden_nans import lines_of_fixed_decisions, loose_answers
from graphdbg.backends.torch.check.reading import name_of
from graphdbg.backends.torch.check.unread_update import READ_LATE
from graphdbg.backends.torch.graph.names import Names
from graphdbg.backends.torch.integrations import layers
from graphdbg.backends.torch.ops import GRADIENT, OPTIMIZER, UNTRACED
from graphdbg.backends.torch.replay.record import StepRecord
from graphdbg.backends.torch.replay.trace import retention
from graphdbg.backends.torch.replay.trace.schemas import Operator
from graphdbg.backends.torch.replay.trace.traced import Traced
from graphdbg.backends.torch.replay.trace.versions import Value, values_in
from graphdbg.model.graph import GRADIENT_SUFFIX

_MOST_SHOWN = 20
_GRAD = Operator("grad", GRADIENT, arguments=("self",))
_RESULT = Operator("alias", "aten", arguments=("self",))
_REAL = Operator("real_value", UNTRACED)
_RECEIVED = Operator("all_reduce", "c10d")
_WHOLE_UPDATE = (
    "The optimizer's step is shown as one op: its gradients were finite, and what it wrote is not. "
    "With `trace=True` (or `--trace`), each of its ops is kept."
)


class Symptoms:
    def __init__(
        self, traced: Traced, record: StepRecord, findings: Findings, names: Names, is_real: bool
    ) -> None:
        """With `is_real`, each of the real step's suspects gets a value, shown or not."""
        self._traced: Traced = weakref.proxy(traced)  # it keeps this, and a cycle its tensors
        self._record, self._findings, self._names = record, findings, names
        self._site = record.stack.site()
        self.values = self._named_results() if record.call.is_a_trainers else list(traced.results)
        self.unreproduced = [each for each in traced.only_when_compiled if each.faults]
        suspects = findings.suspects
        self._add_gradients(
            {id(each.weight) for each in suspects if each.purpose is not Purpose.STATE},
            takes_all=not is_real or findings.has_lost_an_update,
        )
        has_decided = any(each.purpose is Purpose.DECIDED for each in suspects)
        if has_decided or findings.is_undecided:
            retention.check(traced.trace.memory.held)
            findings.fixed_lines = lines_of_fixed_decisions(traced.trace)
            self.values += loose_answers(traced.trace, only_if_read=not findings.has_loose_answers)
        if findings.returned_a_fault:
            self._add_loose_ends()
        if not is_real:
            return
        found = (each for each in suspects if each.purpose is Purpose.FOUND)
        self.values += [traced.value_of(each.tensor, self._site) for each in found]
        if missed := self._missed():
            self._add_real(missed)
        if not record.live:
            self._add_updates([each for each in suspects if each.purpose is Purpose.UPDATED])
        if traced.tracer.retention.spares_weights:
            self._add_healthy_updates()

    def _named_results(self) -> list[Value]:
        traced, live = self._traced, self._record.live
        is_live = live is not None and live.tracer is traced.tracer
        felt = [*self._findings.losses, *self._findings.results]
        names = {x.value if is_live else traced.by_slot.get(x.slot): x.name for x in felt}
        retention.check(traced.results)
        return [
            traced.trace.add_same(_RESULT, x, self._site, names[x]) if x in names else x
            for x in sorted(traced.results, key=lambda x: names.get(x) != "loss")
        ]

    def _add_gradients(self, suspected: set[int], takes_all: bool) -> None:
        traced = self._traced
        gradients = [pair for pair in traced.gradients if id(pair[0]) in suspected or takes_all]
        bad = set(retention.check([value for _, value in gradients]))
        self._gradients: dict[int, Value] = {
            id(weight): value for weight, value in traced.gradients
        }
        self._shows_a_gradient = bool(bad)
        if self._record.call.is_a_trainers and retention.check(self.values):
            return  # they follow from the loss, and their own overflows would pass for origins
        for weight, value in (pair for pair in gradients if pair[1] in bad):
            name = self._names.of(weight) + GRADIENT_SUFFIX
            self.values.append(traced.trace.add_same(_GRAD, value, self._site, name))

    def _add_loose_ends(self) -> None:
        """A module gave a bad number or array. It came from a tensor that no further op took."""
        events = self._traced.trace.events
        retention.check(self._traced.trace.memory.held)
        used = {x for e in events if values_in(e.outputs) for x in values_in(e.arguments)}
        made = (value for event in events if event.operator for value in values_in(event.outputs))
        self.values += [value for value in made if value.faults and value not in used]

    def _add_updates(self, updated: list[Candidate]) -> None:
        by_weight: dict[int, list[Candidate]] = {}
        is_logged = bool(retention.check(list(self._traced.state)))
        purposes = self._findings.purposes
        was_given_faults = not purposes.isdisjoint((Purpose.GRADIENT, Purpose.FOUND))
        if any(each.closure_calls for each in self._record.optimizer_steps):
            was_given_faults |= Purpose.LOSS in purposes  # a line search computes with the loss
        for each in updated:
            gradient = self._gradients.get(id(each.weight))
            is_explained = is_logged and each.optimizer_step and not each.optimizer_step.is_opaque
            if not is_explained and (not was_given_faults or (gradient and gradient.faults)):
                by_weight.setdefault(id(each.weight), []).append(each)
        for written in list(by_weight.values())[:_MOST_SHOWN]:
            weight, update = written[0].weight, written[0].optimizer_step
            assert update
            group = next(
                g for g in update.optimizer.param_groups if any(p is weight for p in g["params"])
            )
            self._add_update(update, group, weight, [each.tensor for each in written])
            if not self._shows_a_gradient:
                self._traced.notes.append(_WHOLE_UPDATE)

    def _add_healthy_updates(self) -> None:
        """Where the old weights were copied, the program's own are the optimizer's results."""
        copied = self._record.log.values_before.keys() & self._gradients.keys()
        for update in (each for each in self._record.optimizer_steps if each.is_opaque):
            for group in update.optimizer.param_groups:
                for weight in group["params"]:
                    if id(weight) in copied and tensors.is_readable(weight):
                        copied.remove(id(weight))
                        values = self._add_update(update, group, weight, [weight])
                        self._traced.tracer.retention.spare(values)

    def _add_update(
        self, update: OptimizerStep, group: dict[str, Any], weight: Any, written: list[Any]
    ) -> list[Value]:
        """What the optimizer did for one weight, as one op."""
        settings = {name: x for name, x in group.items() if type(x) in (float, int, bool)}
        gradient = self._gradients.get(id(weight)) or next(
            iter(tensors.float_parts(weight.grad) if weight.grad is not None else ()), None
        )
        if not update.has_its_gradients:
            gradient = None
            self._traced.notes.append(READ_LATE)
        name = layers.optimizer_name(update.optimizer)
        values = self._traced.trace.add(
            Operator(name, OPTIMIZER, arguments=("grad", *settings)),
            [gradient, *settings.values()],
            [tensors.float_parts(each)[0] for each in written],
            update.stack.site(),
            f"optimizer/{name}",
        )
        self._traced.state.update(zip(values, written, strict=True))
        return values

    def _missed(self) -> Candidate | None:
        """A suspect of the real step that nothing in the trace accounts for."""
        shown = retention.check([*self.values, *self._traced.state])
        if any(value.faults and value.faults.nan for value in shown):
            return None
        has_state = any(value in self._traced.state for value in shown)
        for each in self._findings.suspects:
            if each.purpose in UNCERTAIN_PURPOSES:
                continue
            if each.purpose is Purpose.UPDATED and not self._record.live:
                continue  # it gets a node of its own
            if each.purpose is Purpose.GRADIENT:
                is_shown = self._shows_a_gradient or any(x.faults for x in self._traced.losses)
            elif each.purpose in (Purpose.LOSS, Purpose.RESULT, Purpose.TRIED):
                replayed = shown[0].faults if shown else None
                agrees = verdict(each.faults, replayed) is Agreement.AGREES
                is_shown = agrees or self._shows_a_gradient
            else:
                is_shown = has_state or self._shows_a_gradient
            if not is_shown:
                return each
        return None

    def _add_real(self, missed: Candidate) -> None:
        parts = tensors.float_parts(missed.tensor)
        bad = [parts[k] for k in measuring.measure(parts).bad]
        if not bad:  # the program has cleared it since
            bad = [missed.tensor.new_full((), float("nan"))]
        site = (missed.stack or next(reversed(self._record.passes), self._record).stack).site()
        operator = _RECEIVED if self._record.exchanges else _REAL
        values = self._traced.trace.add(operator, [], bad[:1], site, name_of(missed, self._names))
        self.values += values
        if not self._record.exchanges:
            self.unreproduced += values
