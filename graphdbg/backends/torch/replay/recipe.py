"""Makes the run of a PyTorch step: from its live trace, or by a replay of its call log."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from graphdbg.backends.protocol import Replaced, one_value_each
from graphdbg.backends.shared.stacks import graph_with_sources, stack_at
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.check.candidates import UNCERTAIN_ROLES, Role, weights_of
from graphdbg.backends.torch.containers import tensors_of
from graphdbg.backends.torch.evidence import Evidence
from graphdbg.backends.torch.graph.build import Description
from graphdbg.backends.torch.graph.raised import values_tested
from graphdbg.backends.torch.intercept import patches
from graphdbg.backends.torch.intercept.call_log.log import (
    Entry,
    External,
    Kind,
    Produced,
    with_ancestors,
)
from graphdbg.backends.torch.ops import TRANSLATION
from graphdbg.backends.torch.replay.reconcile import Symptoms
from graphdbg.backends.torch.replay.replay_tracer import Injection
from graphdbg.backends.torch.replay.runner import Manner, Replay
from graphdbg.backends.torch.replay.trace import retention
from graphdbg.backends.torch.replay.trace.traced import Traced
from graphdbg.backends.torch.replay.trace.versions import Value, values_in
from graphdbg.backends.torch.strategies import Strategy
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Node
from graphdbg.model.notes import ONE_MICRO_BATCH
from graphdbg.model.run import Failure, Run, RunBuilder

_NOT_WATCHED = "This step was not watched, so its tensors are gone. `run -f` watches every step."
_POISONED = (
    "New memory holds other leftovers each time, so the replay filled it with NaN to see what "
    "reads it unset."
)
_NEW_WEIGHTS = "The optimizer had already stepped, so the replay used the new weights."


class StepRecipe:
    def __init__(self, evidence: Evidence, strategy: Strategy, error: Exception | None) -> None:
        self._evidence, self._strategy, self._error = evidence, strategy, error

    def run(self, thorough: bool) -> Run:
        evidence = self._evidence
        if not self._strategy.checks:
            feeds = {
                f"{x.feed}:0": tensors.to_host(x.tensor)
                for x in evidence.feeds
                if tensors.can_be_copied(x.tensor)
            }
            run = RunBuilder().build(
                graph_with_sources([], TRANSLATION),
                evidence.fetch_names,
                feeds,
                notes=[_NOT_WATCHED],
            )
            return self._with_error(run, None, ())
        entries: Sequence[Entry]
        if evidence.live:
            traced, entries = self._from_live(evidence.live), evidence.log.entries
        else:
            traced, entries = self._replayed
        run, description = self._described(traced, is_real=self._error is None)
        run.step, run.skipped = evidence.position.step, evidence.scaling.skipped
        run.position = evidence.position.text
        run.micro_batch = self._micro_batch(traced, entries)
        if self._strategy.is_timed and self._error is None:
            run = RunBuilder().build(run.graph, run.fetches, run.feeds)
            run.timings = description.timings
        event, error = traced.trace.failed, traced.tracer.op_error
        is_an_ops = event and error and str(error).partition("\n")[0] in str(self._error)
        tested = values_tested(self._error, traced.trace, traced.questions) if self._error else ()
        node = description.nodes_of.get(event) if event and is_an_ops else None
        names = filter(None, map(description.names_of.get, tested))
        return self._with_error(run, node, tuple(dict.fromkeys(names)))

    def replay(self, replaced: Replaced) -> Run:
        entries, baseline, description = self._baseline
        if not replaced:
            return self._described(baseline, is_real=False)[0]
        ((name, value),) = one_value_each(replaced).items()
        if self._evidence.live:
            name = _counterpart(name, self.run(True), self._described(baseline, is_real=False)[0])
        events = baseline.trace.events
        if name in description.literals:
            event, place = description.literals[name]
            injection = Injection(events.index(event), place, True, value)
        else:
            places = (
                Injection(number, place, False, value)
                for number, event in enumerate(events)
                for place, each in enumerate(values_in(event.outputs))
                if description.names_of.get(each) == name
            )
            if (found := next(places, None)) is None:
                raise GraphdbgError(
                    f"{name} is no part of the replay, which leaves out the optimizer. "
                    "Inject a tensor of the forward or backward pass."
                )
            injection = found
        return self._described(self._replay(entries, Manner(injection)), is_real=False)[0]

    @cached_property
    def _baseline(self) -> tuple[Sequence[Entry], Traced, Description]:
        log, live = self._evidence.log, self._evidence.live
        for value, tensor in live.trace.memory.outside.items() if live else ():
            if (
                value.tensor is not None
                and tensors.is_readable(tensor)
                and value.shape == tensor.shape
            ):
                log.values_before.setdefault(id(tensor), value.tensor)
        entries = with_ancestors(log.entries) if live else self._replayed[1]
        traced = self._replay(entries, Manner())
        return entries, traced, self._described(traced, is_real=False)[1]

    def _from_live(self, live: Traced) -> Traced:
        evidence, traced = self._evidence, Traced(live.tracer)
        site = evidence.stack.site()
        results = sorted(evidence.felt, key=lambda each: each.role is Role.LOSS)
        traced.results = [] if self._error else [each.value for each in results if each.value]
        traced.gradients = [
            (x.weight, x.value) for x in evidence.suspects if x.value and x.role is Role.GRADIENT
        ] + evidence.overflowed
        for each in evidence.asked:
            traced.note_question(each.value, each.stack)
        optimizers = evidence.optimizers.values()
        lasting = [x for each in optimizers for own in each.state.values() for x in tensors_of(own)]
        lasting += [weight for each in optimizers for weight in weights_of(each)]
        for state in evidence.log.snapshots:
            for _, _, held, now in state.buffers():
                if held is None or held.tensor is not now:
                    traced.note_rebound(held.tensor if held else now, now, site)
        traced.note_state([*lasting, *evidence.log.weights()], site, evidence.log.is_scratch)
        return traced

    @cached_property
    def _replayed(self) -> tuple[Traced, Sequence[Entry]]:
        """The first micro-batch that shows a fault, or else the last."""
        manner = Manner(as_compiled=not self._strategy.screens)
        for entries in self._attempts():
            traced = self._replay(entries, manner)
            if self._shows_a_fault(traced):
                return traced, entries
        roles = {each.role for each in self._evidence.suspects}
        if traced.has_allocated and roles & {Role.LOSS, Role.RESULT, Role.GRADIENT}:
            poisoned = self._replay(entries, manner._replace(poisons=True))
            if self._shows_a_fault(poisoned):
                poisoned.notes.append(_POISONED)
                return poisoned, entries
        return traced, entries

    def _attempts(self) -> Iterator[list[Entry]]:
        evidence, entries = self._evidence, self._evidence.log.entries
        roles = {each.role for each in evidence.suspects}
        if roles and roles <= {Role.UPDATED, Role.FOUND} and not evidence.log.values_before:
            yield []  # the gradients were finite, and the weights are no longer what they were
            return
        if roles and roles <= set(UNCERTAIN_ROLES):  # no micro-batch's own results would show it
            yield list(entries)
            return
        ends = [k + 1 for k, entry in enumerate(entries) if entry.kind is Kind.BACKWARD]
        has_lost_weights = any(held.is_stale and held.is_weight for held in evidence.log.held)
        if ends and has_lost_weights and not roles & {Role.LOSS, Role.GRADIENT}:
            yield with_ancestors(entries[ends[-1] :])  # the program's own update, alone
            return
        parts = [entries[a:b] for a, b in zip([0, *ends], [*ends[:-1], None], strict=False)]
        known = [x.slot.entry for x in evidence.suspects if isinstance(x.slot, Produced)]
        if self._is_about_a_loss:  # the one with the largest
            losses = [x for x in evidence.felt if x.role is Role.LOSS]
            worst = max(losses, key=lambda each: each.number or 0).slot if losses else None
            holding = [x for x in parts if isinstance(worst, Produced) and worst.entry in x]
            parts = holding or parts
        first = next((k for k, part in enumerate(parts) if any(map(part.__contains__, known))), 0)
        for part in parts[-1:] if self._error else [*parts[first:], *parts[:first]]:
            yield _micro_batch_of(part, known)

    @property
    def _is_about_a_loss(self) -> bool:
        """Nothing is wrong with the step but the size of a number."""
        return self._strategy.follows_losses and not (self._evidence.suspects or self._error)

    def _replay(self, entries: Sequence[Entry], manner: Manner) -> Traced:
        evidence = self._evidence
        slots = [each.slot for each in evidence.felt if each.role is Role.RESULT]
        slots += [each.slot for each in evidence.suspects if each.role is Role.GRADIENT]
        wanted: list[Produced | External] = [] if self._error else [each for each in slots if each]
        is_about_a_norm = {each.role for each in evidence.suspects} == {Role.NORM}
        manner = manner._replace(
            keeps_gradients=is_about_a_norm,
            spares_the_loss=self._is_about_a_loss,
            spares_weights=self._is_about_a_loss and self._strategy.keeps_weights,
        )
        replay = Replay(evidence.log, entries, manner)
        asked = list(evidence.asked) if self._error else []
        traced = replay.run(evidence.feeds, wanted, evidence.stack.site(), asked)
        if evidence.weights_changed and any(each.from_weights for each in entries):
            traced.notes.append(_NEW_WEIGHTS)
        if self._is_about_a_loss and self._is_one_of_several_passes(entries):
            traced.notes.append(ONE_MICRO_BATCH)
        return traced

    def _is_one_of_several_passes(self, entries: Sequence[Entry]) -> bool:
        passes = self._evidence.passes
        return sum(map(passes.__contains__, entries)) < max(passes.values(), default=0)

    def _shows_a_fault(self, traced: Traced) -> bool:
        if self._strategy.screens:
            retention.check(traced.trace.memory.held)
            return any(x.faults for event in traced.trace.events for x in values_in(event.outputs))
        felt = [*traced.results, *(value for _, value in traced.gradients), *traced.state]
        return bool(retention.check(felt))

    def _described(self, traced: Traced, is_real: bool) -> tuple[Run, Description]:
        """`is_real` adds what the real step showed, and the trace does not."""
        evidence, names = self._evidence, self._evidence.names()
        names.add_copies(traced.real)
        with private.Quiet():
            if traced.symptoms is None:
                traced.symptoms = Symptoms(traced, evidence, names, is_real)
            symptoms = traced.symptoms
            traced.tracer.retention.finish()
            retention.check(traced.trace.memory.held)
            outside = traced.trace.memory.outside.items()
            named = ((value, evidence.feed_name(names.real(tensor))) for value, tensor in outside)
            feeds: dict[Value, str] = {value: name for value, name in named if name}
            description = Description(traced.trace, names, feeds, traced.state)
        run = description.to_run(symptoms.values)
        run.unreproduced = tuple(description.names_of[each] for each in symptoms.unreproduced)
        run.notes = tuple(
            dict.fromkeys([*evidence.notes, *traced.notes, *traced.tracer.retention.notes])
        )
        return run, description

    def _micro_batch(self, traced: Traced, entries: Sequence[Entry]) -> tuple[int, int] | None:
        """The one that the run shows, or in a live trace of several, the first with a NaN."""
        evidence = self._evidence
        numbers = [evidence.passes[entry] for entry in entries if entry in evidence.passes]
        if evidence.live and len(numbers) > 1:
            first = _first_nan(traced)
            ends = zip(evidence.pass_ends, numbers, strict=False)
            numbers = [number for end, number in ends if first is not None and first < end][:1]
        # Where no optimizer has been seen, nothing says that gradients are being accumulated.
        seen = [patches.thread.passes_per_update, *evidence.passes.values()]
        total = evidence.position.micro_batches or (
            max(seen) if evidence.saw_optimizer else seen[0]
        )
        return (numbers[-1], total) if numbers and numbers[-1] <= total > 1 else None

    def _with_error(self, run: Run, node: str | None, tested: tuple[str, ...]) -> Run:
        if self._error is None:
            return run
        if node is None:  # Python code raised, outside any op
            node, nodes = "(raise)", list(run.graph.nodes.values())
            raising = Node(node, "Python", tested, stack=stack_at(self._error))
            run.graph = graph_with_sources([*nodes, raising], TRANSLATION)
        run.error = Failure(type(self._error).__name__, str(self._error), node)
        return run


def _counterpart(name: str, shown: Run, replayed: Run) -> str:
    """A replay also has the ops that made the batch, so its names need not be the trace's."""
    (record, *_), op_type = shown.by_name[name], shown.node(name).op_type
    if record.missing:
        return name
    content = shown.value(record).tobytes()
    alike = [
        x for x in replayed.with_values() if (x.dtype, x.shape) == (record.dtype, record.shape)
    ]
    alike.sort(key=lambda x: (x.tensor_name != name, replayed.node(x.node_name).op_type != op_type))
    return next((x.tensor_name for x in alike if replayed.value(x).tobytes() == content), name)


def _micro_batch_of(part: list[Entry], needed: list[Entry]) -> list[Entry]:
    """With what it depends on, and without the logging of the micro-batch before it."""
    roots = (each for each in part if each.kind is Kind.BACKWARD or each in needed)
    chosen = set(with_ancestors(roots))
    for entry in part:
        if all(made.entry in chosen or not made.entry.from_weights for made in entry.sources):
            chosen.add(entry)
    return with_ancestors(chosen)


def _first_nan(traced: Traced) -> int | None:
    for place, event in enumerate(traced.trace.events):
        if any(value.faults and value.faults.nan for value in values_in(event.outputs)):
            return place
    return None
