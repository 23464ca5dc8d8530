"""One run: it notes what the program would feel, checks that, and reports to the observer."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from graphdbg.backends.modes import Mode
from graphdbg.backends.protocol import Observer, Outcome, Trouble
from graphdbg.backends.torch import hooks, private, tensors, trainers
from graphdbg.backends.torch.check import StepCheck
from graphdbg.backends.torch.earlier import EarlierSteps
from graphdbg.backends.torch.environment import EAGER
from graphdbg.backends.torch.evidence import Evidence
from graphdbg.backends.torch.nests import has_bad_number, leaves, named_tensors
from graphdbg.backends.torch.recipe import StepRecipe
from graphdbg.backends.torch.screen import Screen
from graphdbg.backends.torch.sites import CallStack
from graphdbg.backends.torch.strategies import strategy_for
from graphdbg.backends.torch.suspects import (
    Candidate,
    Role,
    Update,
    buffers_of,
    gradients_of,
    suspects_among,
    tensors_of_optimizer,
)
from graphdbg.backends.torch.tape import Entry, Tape
from graphdbg.backends.torch.traced import Traced
from graphdbg.backends.torch.tracer import Tracer
from graphdbg.model.values import Array

InReach = Callable[[], Iterable[tuple[str, Any]]]
_MOST_TAKEN = 64


class StepCall:
    """What is known before a step runs."""

    def __init__(self, name: str, given: Mapping[str, Any], in_reach: InReach = tuple) -> None:
        self.arguments = (name, given)
        self.in_reach = in_reach

    def fetch_names(self) -> Sequence[str]:
        return [self.arguments[0]]

    def fed_tensors(self) -> list[tuple[str, Any]]:
        return [pair for item in self.arguments[1].items() for pair in named_tensors(*item)]

    def feeds(self) -> Mapping[str, Array]:
        readable = (pair for pair in self.fed_tensors() if tensors.can_be_copied(pair[1]))
        return {f"{name}:0": tensors.to_host(tensor) for name, tensor in readable}


class FoundCall(StepCall):
    def __init__(self, given: Mapping[str, Any], give_way: Callable[[], None]) -> None:
        super().__init__("step", given)
        self.give_way = give_way


class Step:
    def __init__(
        self, call: StepCall, mode: Mode, observer: Observer, tape: Tape, earlier: EarlierSteps
    ) -> None:
        self.strategy = strategy_for(mode)
        self.trouble = Trouble()
        self.evidence = Evidence(
            tape, call.fetch_names(), call.in_reach, CallStack(sys._getframe())
        )
        self.has_updated = self.is_scaled = False
        self.went_backward = False
        self.raised: Exception | None = None
        """By the observer, which has thereby had its say on this step."""
        self.unjudged: list[Candidate] = []
        """Results that count only if no backward pass follows."""
        self.counts_inline_state = True
        self._mode, self._observer, self._tape, self._earlier = mode, observer, tape, earlier
        self._due: list[Candidate] = []
        self._updates_due: list[Update] = []
        self._gradients_are_due = False
        self._states_checked = 0
        self._were_moderate = False
        self._taken: list[Candidate] = []
        self._screen: Screen | None = None
        self._modes = ExitStack()
        with self.trouble, private.Quiet():
            self.evidence.position = trainers.position_at(sys._getframe())
            for name, tensor in call.fed_tensors():
                tape.name_feeds(name, tensor)
                if self.strategy.checks and tape.made(tensor) is None:
                    self.evidence.feeds.append(tape.hold(tensor))
            if self.strategy.traces or (self.strategy.checks and earlier.need_tracing):
                self._trace()
            elif self.strategy.screens:
                self._screen = Screen()
                self._push(self._screen)

    def _push(self, mode: Any) -> None:
        self._modes.enter_context(EAGER)
        private.DISPATCH_MODES.add(mode)
        self._modes.callback(private.DISPATCH_MODES.remove, mode)

    def _trace(self) -> None:
        tracer = Tracer(self.strategy.most_bytes)
        live = self.evidence.live = Traced(tracer)
        site = tracer.sites.latest = self.evidence.stack.site()
        for held in self.evidence.feeds:
            live.trace.memory.read(held.tensor, site)
        self._modes.callback(tracer.sites.forget)
        self._push(tracer)

    def trace_from_now(self, reason: str, is_late: bool) -> None:
        """For a step that a replay could not repeat. `is_late` if that part has already run."""
        if self.evidence.live or not self.strategy.checks:
            return
        self._earlier.need_tracing = True
        self._observer.say_once(
            "tracing",
            f"A replay could not repeat these steps, since {reason}. So each is traced, which is slower.",
        )
        if is_late:
            self.evidence.notes.append(f"The replay may differ from the real run, since {reason}.")
        else:
            self._trace()

    def screen_optimizer(self, is_on: bool) -> None:
        """An optimizer's ops are many and small, and the check of its tensors covers them."""
        if self._screen:
            private.DISPATCH_MODES.remove(self._screen)
            if is_on:
                private.DISPATCH_MODES.add(self._screen)

    def candidate(self, role: Role, name: str, tensor: Any, stack: CallStack) -> Candidate:
        slot = self._tape.made(tensor) or self._tape.hold(tensor)
        # An alias, so that autograd's graph is not held.
        found = Candidate(
            role,
            tensors.alias(tensor) if tensors.is_readable(tensor) else tensor,
            name,
            slot,
            stack=stack,
        )
        if live := self.evidence.live:
            found.value = live.value_of(tensor, stack.site())
        return found

    def note_backward(self, entry: Entry, losses: Sequence[Any]) -> None:
        self.went_backward = self._gradients_are_due = True
        self.unjudged.clear()
        self.evidence.passes[entry] = hooks.thread.backward_passes + 1
        if live := self.evidence.live:
            self.evidence.pass_starts.append((len(live.trace.events), self.evidence.passes[entry]))
        for tensor in losses:
            count = sum(each.role is Role.LOSS for each in self.evidence.felt)
            loss = self.candidate(Role.LOSS, f"loss{count or ''}", tensor, entry.stack)
            entry.losses += [loss.slot]
            self.evidence.felt.append(loss)
            self._due.append(loss)

    def note_taken(
        self, tensor: Any, numbers: Any, stack: Callable[[], CallStack]
    ) -> Candidate | None:
        """Values that the program has brought to the host. Returns them if they are not finite."""
        is_bad = has_bad_number(float(numbers) if _spells_a_fault(numbers) else numbers)
        if not (is_bad or self.evidence.live) or len(self._taken) >= _MOST_TAKEN * (1 + is_bad):
            return None
        self._taken.append(
            self.candidate(Role.RESULT, f"number{len(self._taken)}", tensor, stack())
        )
        self.evidence.took_a_fault |= is_bad
        return self._taken[-1] if is_bad else None

    def before_update(self, weights: Iterable[Any], update: Update | None) -> None:
        """The last moment at which the step can be replayed as it was."""
        weights, suspects = list(weights), []
        with self.trouble, private.Quiet():
            more = [] if self.is_scaled else gradients_of(weights)
            if update and update.optimizer not in self._earlier.optimizers:
                self._earlier.optimizers.add(update.optimizer)
                more += tensors_of_optimizer(update, Role.FOUND)
            suspects = self._check(more)
            if update:
                update.has_moderate_gradients = self._were_moderate and not self.is_scaled
        self._report(suspects)
        with self.trouble, private.Quiet():
            evidence = self.evidence
            if evidence.live:
                pass  # the trace keeps what is overwritten
            elif evidence.suspects or evidence.took_a_fault or self._is_dirty():
                self._tape.keep_values(weights)
            else:
                evidence.weights_changed = True
        self._gradients_are_due, self.has_updated = False, True

    def after_update(self, update: Update, is_opaque: bool) -> None:
        update.is_opaque = is_opaque
        self._updates_due.append(update)
        self.evidence.optimizers[id(update.optimizer)] = update.optimizer

    def check_now(self, results: Sequence[Candidate] = ()) -> None:
        """Checks these results and all that is due, without ending the step."""
        suspects = []
        with self.trouble, private.Quiet():
            self.evidence.felt += results
            suspects = self._check([*results, *self._due_at_a_pause()])
        self._report(suspects)

    def forget_so_far(self) -> None:
        """Keeps a long step from growing without bound. All must have been checked."""
        self._tape.restart()
        self._states_checked, self.has_updated = 0, False
        self.evidence.restart()

    @property
    def can_forget(self) -> bool:
        return not (
            self.evidence.live
            or (self.strategy.is_judged_at_the_end and (self.evidence.suspects or self._is_dirty()))
        )

    def _is_dirty(self) -> bool:
        return self._screen is not None and self._screen.is_dirty()

    def _due_at_a_pause(self) -> list[Candidate]:
        states = self._tape.module_states
        found = buffers_of(states[self._states_checked :])
        self._states_checked = len(states)
        if self._gradients_are_due and not self.is_scaled:
            found += gradients_of(self._tape.weights())
        self._gradients_are_due = False
        known = {id(each.tensor) for each in found}
        for held in self._tape.held:
            is_input = held.feed or held.gradient_of is not None or not self.counts_inline_state
            may_be_written = held.is_written or (held.copy is not None and held.is_inline)
            if (
                may_be_written
                and (held.is_weight or not is_input)
                and id(held.tensor) not in known
                and not held.is_scratch
            ):
                found.append(Candidate(Role.STATE, held.tensor, slot=held))
        return found

    def _check(self, more: list[Candidate]) -> list[Candidate]:
        if not self.strategy.checks:
            return []
        updated = [
            x for each in self._updates_due for x in tensors_of_optimizer(each, Role.UPDATED)
        ]
        candidates = [*self._due, *more, *updated]
        self._due, self._updates_due = [], []
        suspects, self._were_moderate = suspects_among(candidates, self._earlier)
        live = self.evidence.live
        for each in suspects:
            each.slot = each.slot or self._tape.made(each.tensor)
            if live and each.value is None and each.role in (Role.GRADIENT, Role.FOUND):
                each.value = live.value_of(each.tensor, self.evidence.stack.site())
        self.evidence.suspects += suspects
        return suspects

    def _report(self, suspects: list[Candidate]) -> None:
        if suspects:
            with hooks.silenced(OUR_MODES):
                try:
                    self._observer.interim(self._outcome(None, None))
                except Exception as error:
                    self.raised = error
                    raise

    def finish(self, result: Any, error: BaseException | None) -> None:
        """Ends the step, and lets the observer act on it."""
        self._modes.close()
        error = error or self.raised
        self._earlier.count += 0 if error else 1
        outcome = None
        with hooks.silenced(OUR_MODES):
            try:
                if isinstance(error, Exception | None):
                    if error is None:
                        with self.trouble, private.Quiet():
                            self._check_at_the_end(result)
                    outcome = self._outcome(result, error)
            finally:
                self._observer.end(outcome)

    def _check_at_the_end(self, result: Any) -> None:
        stack, named = self.evidence.stack, named_tensors("result", result)
        results = [self.candidate(Role.RESULT, name, tensor, stack) for name, tensor in named]
        has_numbers = len(named) < sum(1 for _ in leaves("", result))
        if has_bad_number(result) or (not named and (result is not None or not self.went_backward)):
            results += self._taken if self.counts_inline_state else ()
        if has_numbers and has_bad_number(result) and not self._taken:
            self.evidence.returned_a_fault = bool(self._tape.module_states)
        if self.is_scaled:  # gradients overflow now and then by design, and that step is skipped
            results = [
                x
                for x in results
                if not getattr(getattr(x.slot, "entry", None), "from_gradients", False)
            ]
        results += self.unjudged
        self.evidence.felt += results
        self._check([*results, *self._due_at_a_pause()])

    def _outcome(self, result: Any, error: Exception | None) -> Outcome:
        evidence = self.evidence
        trouble = self.trouble.error or (evidence.live and evidence.live.tracer.trouble)
        recipe = StepRecipe(evidence, self.strategy, error)
        check = StepCheck(evidence, recipe, self._mode, result, self._screen)
        return Outcome(result, check, recipe, error, isinstance(error, StopIteration), trouble)


def _spells_a_fault(item: Any) -> bool:
    return type(item) is str and item.strip().lstrip("+-") in ("nan", "inf")


class ListeningMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """The base of the modes by which graphdbg hears a step's calls."""


OUR_MODES = (ListeningMode, Tracer, Screen)
