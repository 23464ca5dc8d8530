"""A model that is learning is left in eval mode, or an evaluation drops out or moves statistics."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from graphdbg.analysis.checks.draws import first_dropout
from graphdbg.analysis.checks.step import Step
from graphdbg.analysis.checks.verdicts import CLEAN, Check, Finding, Unchecked, Verdict
from graphdbg.analysis.elements import Operation
from graphdbg.model.graph import MODULE, WITHOUT_GRADIENT, Kind, user_frame
from graphdbg.model.probe import Module
from graphdbg.model.run import TensorRecord
from graphdbg.model.values import digest

_STATISTIC = re.compile(r"(running|moving)_(mean|var)|batch_stats/")
_SMALL = 1 << 20
"""Elements of a tensor that is worth comparing with the next step's."""


class _Pending(NamedTuple):
    """An evaluation's finding, which the next step may yet explain."""

    finding: Finding
    given: str
    made: set[str]
    """Digests of its input, and of its results."""


class Mode(Check):
    kind = "mode"
    compares_steps = True

    def __init__(self) -> None:
        self._trained: set[Hashable] = set()
        """The modules that have learnt while in training mode."""
        self._learners: set[frozenset[Hashable]] = set()
        """The modules of each update. There are several sets if models are trained in turn."""
        self._dropouts: dict[Hashable, str] = {}
        self._pending: _Pending | None = None

    def look(self, step: Step) -> Iterator[Verdict]:
        pending, self._pending, self.is_waiting = self._pending, None, False
        if pending:
            yield _unless_explained(pending, step)
        if step.number > 1:
            return
        if step.probe.is_training():
            yield from self._of_training(step)
        elif step.heads:
            yield from self._of_an_evaluation(step)

    def finish(self) -> Iterator[Verdict]:
        if self._pending:
            yield self._pending.finding

    def _of_training(self, step: Step) -> Iterator[Verdict]:
        models = step.probe.models()
        learning = [x for each in models for x in each.with_parts() if x.is_learning]
        found = [x for each in models for x in self._wrongly_evaluating(each, learning)]
        self._trained.update(each.key for each in learning if each.is_training)
        self._learners.update([frozenset(each.key for each in learning)] if learning else ())
        for module in found:
            parts = list(module.with_parts())
            dropouts = sum(each.drops_out for each in parts)
            norms = sum(each.keeps_statistics for each in parts)
            idle = [f"dropout was off in {dropouts} of its layers"] if dropouts else []
            idle += [f"the statistics stood still in {norms} of its layers"] if norms else []
            yield self.found(
                user_frame(module.called_at),
                f"{module.name} is learning while it is in eval mode",
                f"in a step that updates its weights, {' and '.join(idle)}",
                "call its train(), also after each evaluation; in Keras, pass training=True",
                module.name,
            )
        if not models and (lost := self._lost_dropout(step)):
            yield lost
        elif not models and (frozen := _unmoved_statistics(step)):
            reader = next(step.takers(frozen[0]))
            yield self.found(
                reader.node.location,
                "a model is learning while its batch norms are in inference mode",
                f"a step that updates their scales reads {frozen[0].node_name}, and moves none of "
                f"the {len(frozen)} statistics",
                "call the model in training mode, as with training=True, and keep its statistics",
                frozen[0].node_name,
            )
        yield CLEAN

    def _lost_dropout(self, step: Step) -> Finding | None:
        """Where no mode is known: the same function dropped out before an evaluation."""
        function = step.probe.shape()
        if dropout := first_dropout(step):
            self._dropouts[function] = dropout.node.name
        elif step.heads and (earlier := self._dropouts.get(function)):
            return self.found(
                step.operation(step.heads[0]).node.location,
                "a model is learning while it is in eval mode",
                f"the first training step dropped out at {earlier}, and this one does not",
                "put the model back in training mode after each evaluation",
            )
        return None

    def _wrongly_evaluating(self, module: Module, learning: Sequence[Module]) -> Iterator[Module]:
        """To freeze the statistics of one part of a model is a usual thing to do."""
        parts = list(module.with_parts())
        own = [each for each in parts if each.is_learning and not each.keeps_statistics]
        if any(each.is_training for each in parts):
            yield from (
                x for part in module.parts for x in self._wrongly_evaluating(part, learning)
            )
        elif own and any(each.drops_out or each.keeps_statistics for each in parts):
            is_all = not any(each.is_training for each in learning)
            has_switched = any(each.key in self._trained for each in own)
            if is_all or has_switched or any(each.drops_out for each in parts):
                yield module

    def _of_an_evaluation(self, step: Step) -> Iterator[Verdict]:
        dropout = first_dropout(step)
        moved = [name for name in step.run.writes if _STATISTIC.search(name)]
        models = step.probe.models()
        parts = [x for each in models for x in each.with_parts()]
        training = [each for each in models if each.is_training]
        # Dropout layers that are switched on in a model in eval mode are meant to sample.
        is_sampling = not training and any(each.is_training for each in parts)
        if not (dropout or moved) or is_sampling:
            yield CLEAN
            return
        was_trained = any(each.key in self._trained for each in parts)
        is_used = any(MODULE not in each.node.attrs for each in step.after_heads)
        is_a_look = was_trained and is_used and len(self._learners) < 2
        if not (_is_scored(step) or is_a_look or (models and not training)):
            yield Unchecked("a model ran in training mode with no loss, perhaps on purpose", True)
            return
        effects = [f"{dropout.node.name} dropped out"] if dropout else []
        effects += [f"{moved[0]} was changed"] if moved else []
        first = dropout.node if dropout else step.run.graph.writers[moved[0]][0]
        finding = self.found(
            user_frame(training[0].called_at) if training else first.location,
            "an evaluation runs in training mode",
            f"in a call that no backward pass follows, {' and '.join(effects)}",
            "call eval() on the model first" if training else "pass the mode on, as training=False",
            training[0].name if training else first.name,
        )
        results = [*step.heads, *(each.record for each in step.after_heads)]
        self._pending = _Pending(finding, _given(step), _digests(step, results))
        self.is_waiting = True


def _unless_explained(pending: _Pending, step: Step) -> Verdict:
    if not step.probe.is_training():
        is_repeated = step.inputs and _given(step) == pending.given
        return CLEAN if is_repeated else pending.finding  # as Monte Carlo dropout does
    # The step has the call's results as data, or has the call itself as its own first part.
    is_a_teacher = any(
        WITHOUT_GRADIENT in x.node.attrs and x.row.takes_weights for x in step.operations
    )
    is_a_teacher = is_a_teacher or not pending.made.isdisjoint(_digests(step, step.data))
    return CLEAN if is_a_teacher else pending.finding


def _given(step: Step) -> str:
    return digest(step.value(step.inputs[0].content))


def _digests(step: Step, records: Sequence[TensorRecord]) -> set[str]:
    values = step.values(each for each in records if 1 < (each.size or 0) <= _SMALL).values()
    return {digest(each) for each in values if (each != each.flat[0]).any()}


def _is_scored(step: Step) -> bool:
    """Whether the model's output is compared with data, and that is folded into a number."""

    def takes_data(operation: Operation) -> bool:
        return any(
            (x.size or 0) > 1 and x.node_name not in step.of_weights for x in operation.given
        )

    compared = step.after(each.node.name for each in step.after_heads if takes_data(each))
    return any(x.node.name in compared and x.record.size == 1 for x in step.after_heads)


def _unmoved_statistics(step: Step) -> list[TensorRecord]:
    """Where no mode is known: the statistics of layers that learn, if the step moves none."""
    run = step.run
    variables = [x.record for x in step.operations if x.node.kind is Kind.VARIABLE]
    statistics = [each for each in variables if _STATISTIC.search(each.node_name)]

    def layer_of(name: str) -> str:
        return name.replace("batch_stats/", "params/").rpartition("/")[0].rpartition("params/")[2]

    learning = {layer_of(name) for name in run.gradients}
    # A function may hand back the new ones, under no name.
    results = (run.by_name[name][0] for name in run.fetches if name in run.by_name)
    shapes = {each.shape for each in statistics}
    later = step.varying & step.after(each.node_name for each in statistics)
    is_returned = any(each.node_name in later and each.shape in shapes for each in results)
    if is_returned or any(_STATISTIC.search(name) for name in run.writes):
        return []
    return [each for each in statistics if layer_of(each.node_name) in learning]
