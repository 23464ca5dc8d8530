"""One run of a PyTorch program, from the observer's `begin` to its `end`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from graphdbg.backends.modes import Mode
from graphdbg.backends.protocol import Observer, Outcome, Trouble
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.check.candidates import Candidate, Update
from graphdbg.backends.torch.check.checker import Checker
from graphdbg.backends.torch.check.every_op import EveryOpCheck
from graphdbg.backends.torch.check.hidden_nans import probes_of
from graphdbg.backends.torch.check.reading import StepCheck
from graphdbg.backends.torch.containers import named_tensors, tensors_of
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.evidence import Evidence
from graphdbg.backends.torch.integrations import trainers
from graphdbg.backends.torch.intercept import patches
from graphdbg.backends.torch.intercept.call_log.environment import EAGER
from graphdbg.backends.torch.intercept.call_log.log import CallLog, Entry, External
from graphdbg.backends.torch.intercept.function_mode import silenced
from graphdbg.backends.torch.intercept.function_traits import Traits
from graphdbg.backends.torch.replay.recipe import StepRecipe
from graphdbg.backends.torch.replay.trace import room
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.backends.torch.replay.trace.traced import Traced
from graphdbg.backends.torch.replay.trace.tracer import Tracer
from graphdbg.backends.torch.strategies import strategy_for
from graphdbg.model.notes import IDLE_OPTIMIZER
from graphdbg.model.values import Array

MOST_BYTES_LOGGED = 1 << 24
MOST_ENTRIES = 50_000
_TESTS = ("isfinite", "isinf", "isnan")
_FORGOTTEN = "The step was too long to keep whole, so the replay begins part of the way through."


class StepCall:
    """What is known before a step runs."""

    def __init__(
        self,
        name: str,
        given: Mapping[str, Any],
        in_reach: Callable[[], Iterable[tuple[str, Any]]] = tuple,
    ) -> None:
        """`in_reach` gives names that the program knows its models and tensors by."""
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
    """A step that the program has not marked."""

    def __init__(
        self, given: Mapping[str, Any], give_way: Callable[[Exception | None], None]
    ) -> None:
        super().__init__("step", given)
        self.give_way = give_way


class KerasCall(StepCall):
    """One call of a model's step function, which is given a list of batches."""

    def __init__(self, model: Any, name: str, args: Sequence[Any]) -> None:
        batches = args[0] if args and type(args[0]) is list else []
        parts = [each if isinstance(each, tuple | list) else (each,) for each in batches]
        columns = (x[0] if len(x) == 1 else x for x in zip(*parts, strict=False))
        given = dict(zip(("x", "y", "sample_weight"), columns, strict=False))
        super().__init__(name, given, lambda: [("model", model)])


class Step:
    def __init__(
        self, call: StepCall, mode: Mode, observer: Observer, log: CallLog, earlier: EarlierSteps
    ) -> None:
        is_found = isinstance(call, FoundCall)
        self.strategy = strategy_for(mode)
        self.trouble = Trouble()
        self.evidence = Evidence(
            log, call.fetch_names(), call.in_reach, CallStack(sys._getframe()), earlier
        )
        self.evidence.sums_losses = is_found
        self.evidence.is_of_keras = isinstance(call, KerasCall)
        self.checker = Checker(self.evidence, earlier, is_found, mode.measures_all)
        self.has_updated = self.went_backward = False
        self.raised: Exception | None = None
        """By the observer, which has thereby had its say on this step."""
        self._mode, self._observer, self._log, self._earlier = mode, observer, log, earlier
        self._first_node = private.next_sequence_number()
        self._trained: Any = None
        """A weight that has got a gradient."""
        self._screen: EveryOpCheck | None = None
        self._modes = ExitStack()
        with self.trouble, private.Quiet():
            self.evidence.position = trainers.position_at(sys._getframe())
            for name, tensor in call.fed_tensors():
                log.name_feeds(name, tensor)
                if log.made(tensor) is None:
                    self.evidence.feeds.append(log.hold(tensor))
                else:
                    self.evidence.made_feeds.add(name)
            if self.strategy.traces or (self.strategy.checks and earlier.need_tracing):
                self._trace()
            elif self.strategy.screens:
                self._screen = EveryOpCheck()
                self._push(self._screen)

    def _push(self, mode: Any) -> None:
        self._modes.enter_context(EAGER)
        private.DISPATCH_MODES.add(mode)
        self._modes.callback(private.DISPATCH_MODES.remove, mode)

    def _trace(self) -> None:
        tracer = Tracer(room.bytes_to_capture() if self.strategy.keeps_all else None)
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
        message = f"A replay could not repeat these steps, since {reason}. So each is traced"
        self._observer.say_once("tracing", f"{message}, which is slower.")
        if is_late:
            self.evidence.notes.append(f"The replay may differ from the real run, since {reason}.")
        else:
            with private.Quiet():
                self._trace()

    def made_unheard(self, held: External) -> bool:
        """Whether autograd made the tensor in this step, though no entry gave it."""
        node = held.tensor.grad_fn if held.requires_grad else None
        return node is not None and private.forward_sequence_number(node) >= self._first_node

    def switch_screen(self, is_on: bool) -> None:
        """An optimizer's ops are many and small, and the check of its tensors covers them."""
        if self._screen:
            private.DISPATCH_MODES.remove(self._screen)
            if is_on:
                private.DISPATCH_MODES.add(self._screen)

    def note_scaler(self, function: Any, args: Any, result: Any) -> None:
        """A GradScaler made the last call in the call log."""
        for held in self._log.entries[-1].held if self._log.entries else ():
            held.is_scratch = True
        scaling = self.evidence.scaling
        with self.trouble, private.Quiet():
            if function is private.UPDATE_SCALE:
                scaling.note_new_scale(args[2])
            elif isinstance(result, torch.Tensor) and result.requires_grad:
                scaling.note_scaled(result, *args[:2])
        if function is private.UPDATE_SCALE:  # also when the optimizer's step was skipped
            self.has_updated = True
            patches.note_update()
            self._report(self.checker.note_skip)

    def note_inline(self, traits: Traits, entry: Entry, args: Any, result: Any) -> None:
        """In a `private.Quiet` block, after a torch function."""
        if entry.from_gradients:
            if type(result) is torch.Tensor and result.is_floating_point() and result.numel() == 1:
                self.checker.note_norm(traits.name, result, entry.stack)
        elif traits.name in _TESTS:
            self.checker.note_tested(args[0], entry.stack)
        elif traits.may_decide and self.strategy.checks:
            results = tensors_of(result)
            if not results or results[-1].is_floating_point():
                return
            is_a_target = entry.from_weights and not entry.environment.has_grad
            if is_a_target or not self.went_backward:
                probes = probes_of(traits.name, tensors_of(args), results, traits.is_a_cast)
                self.checker.decisions += [x._replace(is_a_target=is_a_target) for x in probes]

    def note_logged(self, tensor: Any) -> None:
        """An evaluation often returns nothing, and only logs its loss."""
        with self.trouble, private.Quiet():
            self.checker.unjudged += self.checker.results(tensor, CallStack(sys._getframe()))

    def before_backward(self, entry: Entry, roots: Iterable[Any]) -> None:
        self.went_backward = True
        self.evidence.passes[entry] = patches.thread.backward_passes + 1
        losses = self.evidence.scaling.unscaled([x for x in roots if isinstance(x, torch.Tensor)])
        entry.losses = [self.checker.note_loss(each, entry.stack).slot for each in losses]
        self.evidence.is_undecided = False

    @property
    def has_dropped_its_gradients(self) -> bool:
        """As a program does that skips the update for a bad batch."""
        return self._trained is not None and self._trained.grad is None

    def after_backward(self) -> None:
        if self._trained is None and self.evidence.sums_losses:
            states = self._log.snapshots
            with self.trouble, private.Quiet():
                weights = (each for state in states[:1] for each in state.parameters())
                self._trained = next((x for x in weights if x.is_leaf and x.grad is not None), None)
        if live := self.evidence.live:
            self.evidence.pass_ends.append(len(live.trace.events))

    def before_write(self, written: Sequence[External]) -> None:
        """A first write to a weight after a backward pass is an update that is made by hand."""
        if self.went_backward and not self.has_updated and any(x.is_weight for x in written):
            self.before_update(self._log.weights(), None)
            patches.note_update()

    def before_update(self, weights: Sequence[Any], update: Update | None) -> None:
        """The last moment at which the step can be replayed as it was."""
        self.evidence.saw_optimizer = True
        self._report(lambda: self.checker.check_before_update(weights, update))
        self._report(lambda: self.checker.note_skip() or self.strategy.shows_each_update)
        self.has_updated, evidence = True, self.evidence
        with self.trouble, private.Quiet():
            if self.went_backward and update and _is_idle(update, weights):
                evidence.notes += [IDLE_OPTIMIZER] * (IDLE_OPTIMIZER not in evidence.notes)
            if not self.strategy.checks:
                self.checker.measure_before_update(weights, update)
            if evidence.live or not self.strategy.checks:
                return
            is_in_doubt = evidence.suspects or evidence.took_a_fault or self._is_dirty()
            if is_in_doubt or self.strategy.keeps_weights:
                self._log.keep_values(weights)
            else:
                evidence.weights_changed |= update is not None and update.is_opaque

    def after_update(self, update: Update) -> None:
        self.checker.note_update(update)
        self.evidence.updates.append(update)
        self.evidence.optimizers[id(update.optimizer)] = update.optimizer

    def check_now(self, results: Sequence[Candidate] = (), is_an_answer: bool = False) -> None:
        """Checks these results and all that is due, without ending the step.

        With `is_an_answer`, the program has had its chance to mask what it has decided so far.
        """
        evidence, check = self.evidence, self.checker.check_all
        self._report(
            lambda: check(results, is_an_answer) or (is_an_answer and evidence.is_undecided)
        )

    def shorten(self) -> None:
        """Checks and forgets what would make the call log grow without bound."""
        log, evidence = self._log, self.evidence
        is_full = len(log.entries) > MOST_ENTRIES
        is_heavy = self.went_backward and log.bytes_held > MOST_BYTES_LOGGED
        if not (self.has_updated or is_full or (is_heavy and not log.awaits_backward)):
            return
        is_needed_at_the_end = self.strategy.is_judged_at_the_end
        if evidence.live and is_needed_at_the_end:
            return
        if self.strategy.keeps_weights and not is_full:
            return
        self.check_now(is_an_answer=True)
        if not (is_needed_at_the_end and (evidence.suspects or self._is_dirty())):
            evidence.notes += [_FORGOTTEN] * (is_full and not evidence.live)
            self.has_updated = self.went_backward = False
            with self.trouble, private.Quiet():
                self.checker.measure_losses()
            with private.Quiet():
                log.restart()
            evidence.restart()
            if evidence.is_of_keras:  # `steps_per_execution` makes several steps in one call
                with self.trouble, private.Quiet():
                    evidence.position = trainers.position_at(sys._getframe())

    def _is_dirty(self) -> bool:
        return self._screen is not None and self._screen.is_dirty()

    def _report(self, check: Callable[[], object]) -> None:
        """`check` tells whether there are new suspects."""
        suspects: object = None
        with self.trouble, private.Quiet():
            suspects = check() if self.strategy.checks else ()
        if suspects:
            try:
                with silenced():
                    self._observer.interim(self._outcome(None, None))
            except Exception as error:
                self.raised = error
                raise
            if not self.strategy.is_judged_at_the_end:
                self.evidence.forget_doubts()

    def finish(self, result: Any, error: BaseException | None) -> None:
        """Ends the step, and lets the observer act on it."""
        self._modes.close()
        error, outcome = error or self.raised, None
        with silenced():
            try:
                if error is None and self.strategy.checks:
                    with self.trouble, private.Quiet():
                        self.checker.check_at_the_end(result, self.strategy.reports_each_skip)
                    self._earlier.count += 1
                elif error is None:
                    with self.trouble, private.Quiet():
                        self.checker.measure_at_the_end(result)
                if isinstance(error, Exception | None):
                    outcome = self._outcome(result, error)
            finally:
                self._observer.end(outcome)

    def _outcome(self, result: Any, error: Exception | None) -> Outcome:
        evidence, live = self.evidence, self.evidence.live
        trouble = self.trouble.error or (live.tracer.trouble if live else None)
        recipe = StepRecipe(evidence, self.strategy, error)
        check = StepCheck(evidence, recipe, self._mode, result, self._screen)
        return Outcome(result, check, recipe, error, isinstance(error, StopIteration), trouble)


def _is_idle(update: Update, weights: Sequence[Any]) -> bool:
    """Other optimizers than PyTorch's own may get their gradients in other ways."""
    is_pytorchs = type(update.optimizer).__module__.startswith("torch.optim.")
    return is_pytorchs and all(each.is_leaf and each.grad is None for each in weights)
