"""One step of a PyTorch program, and what came of it."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

import numpy as np
import torch

from graphdbg.backends.modes import Mode, Profile, Strategies
from graphdbg.backends.protocol import Outcome, Trouble
from graphdbg.backends.shared.stacks import graph_with_sources, stack_of
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.describe import Description
from graphdbg.backends.torch.journal import Journal
from graphdbg.backends.torch.memory import Event, Value, values_in
from graphdbg.backends.torch.naming import Names
from graphdbg.backends.torch.ops import TRANSLATION
from graphdbg.backends.torch.sites import Site
from graphdbg.backends.torch.trace import Trace, starts_backward
from graphdbg.backends.torch.tracer import Tracer, Watcher
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Graph, Node
from graphdbg.model.run import Failure, Run, RunBuilder, Selection
from graphdbg.model.values import Array, NonFinite, count_non_finite

MOST_BYTES_HELD = 1 << 29
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


@dataclass
class Habits:
    """What the steps before this one were like."""

    bytes_made: float = math.inf


class Step:
    """What is known before it runs."""

    def __init__(
        self,
        name: str,
        given: Mapping[str, Any],
        caller: FrameType,
        in_reach: Callable[[], Iterable[tuple[str, Any]]],
        run_bare: Callable[[], Any],
        habits: Habits,
    ) -> None:
        self.habits = habits
        self.arguments = (name, given)
        self.caller = caller
        self.in_reach = in_reach
        self.run_bare = run_bare

    def fetch_names(self) -> Sequence[str]:
        return [self.arguments[0]]

    def fed_tensors(self) -> list[tuple[str, Any]]:
        leaves = (
            leaf for item in self.arguments[1].items() for leaf in private.named_leaves(*item)
        )
        return [(name, leaf) for name, leaf in leaves if isinstance(leaf, torch.Tensor)]

    def feeds(self) -> Mapping[str, Array]:
        readable = (pair for pair in self.fed_tensors() if tensors.is_readable(pair[1]))
        return {f"{name}:0": tensors.to_host(tensor) for name, tensor in readable}

    def execute(self, mode: Mode) -> Outcome:
        capture = StepCapture(self, mode)
        try:
            with capture.watching():
                capture.result = self.run_bare()
        except Exception as error:
            capture.error = error
        return capture.outcome()


class _Watchers(Strategies[Watcher | None]):
    def __init__(self, step: Step, mode: Mode) -> None:
        self._step, self._mode = step, mode

    def skip(self) -> Watcher | None:
        return Tracer(math.inf) if self._mode.watch else None

    def capture(self, selection: Selection, thorough: bool) -> Watcher:
        return Tracer(math.inf)

    def profile(self) -> Watcher:
        return Tracer(MOST_BYTES_HELD)

    def screen(self, selection: Selection) -> Watcher:
        return Journal()

    def guard(self) -> Watcher:
        was_small = self._step.habits.bytes_made <= MOST_BYTES_HELD
        return Journal() if was_small else Tracer(MOST_BYTES_HELD)


class StepCapture:
    def __init__(self, step: Step, mode: Mode) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._trouble = Trouble()
        self._step = step
        self._mode = mode
        self._fed: list[tuple[str, Any]] = []
        self._site: Site | None = None
        chosen = mode.choose(_Watchers(step, mode))
        self._is_skipped = chosen is None
        self.watcher = chosen or Tracer(0)

    def outcome(self) -> Outcome:
        is_routine = isinstance(self.error, StopIteration)
        trouble = self._trouble.error or self.watcher.trouble
        return Outcome(self.result, self, self, self.error, is_routine, trouble)

    def replay(self, replaced: Mapping[str, Array]) -> Run:
        raise GraphdbgError("This framework has no graph to replay, so inject cannot be used.")

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._is_skipped:
            yield
            return
        watcher = self.watcher
        with self._trouble:
            self._site = watcher.sites.at(self._step.caller)
            self._fed = self._step.fed_tensors()
            watcher.feed([tensor for _, tensor in self._fed], self._site)
        try:
            with watcher.watching():
                yield
        finally:
            with self._trouble:
                self._step.habits.bytes_made = watcher.bytes_made()

    @cached_property
    def _trace(self) -> Trace:
        return self.watcher.trace()

    @cached_property
    def _feeds(self) -> dict[Value, str]:
        pairs = zip(self._trace.fed, self._fed, strict=True)
        return {value: name for value, (name, _) in reversed(list(pairs))}

    def _returned(self) -> list[Any]:
        return [each for each in private.tree_leaves(self.result) if isinstance(each, torch.Tensor)]

    @cached_property
    def _names(self) -> Names:
        roots = {
            id(e.site.modules[0]): e.site.modules[0] for e in self._trace.events if e.site.modules
        }
        return Names(roots.values(), self.watcher.optimizers, self._step.in_reach())

    @cached_property
    def _state(self) -> dict[Value, Any]:
        """Each tensor that outlasts the step and was written, by its last value. Not gradients."""
        memory = self._trace.memory
        lasting = list(memory.outside.values())
        parameters = [each for each in lasting if each.is_leaf and each.requires_grad]
        gradients = {memory.storage_of(each.grad) for each in parameters if each.grad is not None}
        states = (
            state for optimizer in self.watcher.optimizers for state in optimizer.state.values()
        )
        kept = [
            each for each in private.tree_leaves(list(states)) if isinstance(each, torch.Tensor)
        ]
        buckets = self._communicated()
        state: dict[Value, Any] = {}
        for tensor in [*kept, *lasting]:
            storage = memory.storage_of(tensor)
            if storage and storage.writes and storage not in gradients and self._site:
                is_scratch = storage.outside in self._feeds or not buckets.isdisjoint(
                    storage.writes
                )
                if not is_scratch or tensor.requires_grad:
                    state.setdefault(memory.read(tensor, self._site), tensor)
        for parameter in filter(tensors.is_readable, parameters):
            now = tensors.alias(parameter)
            storage = memory.storage_of(now)
            if storage and storage.outside is None and self._site:  # assigned through `.data`
                state.setdefault(memory.read(now, self._site), parameter)
        return state

    def _communicated(self) -> set[Value]:
        """Gradients on their way between processes."""
        events = (e for e in self._trace.events if e.operator and e.operator.name == "allreduce_")
        return {value for event in events for value in values_in(event.outputs)}

    @cached_property
    def _results(self) -> list[Value]:
        """What the step returned, and the losses that it went backward from."""
        memory, events, site = self._trace.memory, self._trace.events, self._site
        if site is None:
            return []
        leaves = self._returned()
        found = [memory.read(each, site) for each in leaves]
        seeds = [e for e in events if e.operator and starts_backward(e.operator, e.site)]
        found += [self._unscaled(event.arguments[0]) for event in seeds]
        if not leaves and (not seeds or self.result is not None):  # numbers, taken with item()
            taken = (e for e in events if _is(e, "_local_scalar_dense") or _is(e, "item"))
            found += [
                e.arguments[0] for e in taken if not e.site.passes_through(private.OPTIMIZER_FILE)
            ]
        if any(_is(e, _UNSCALE) and _found_inf(e) for e in events):
            # GradScaler skips this step, and what came of its gradients is expected to be bad.
            forward = events[: events.index(seeds[0])] if seeds else []
            made = {value for event in forward for value in values_in(event.outputs)}
            found = [value for value in found if value in made]
        return found

    def _unscaled(self, loss: Value) -> Value:
        maker = next((e for e in reversed(self._trace.events) if loss in e.outputs), None)
        is_scaled = maker and maker.site.passes_through(private.SCALER_FILE, depth=3)
        return maker.arguments[0] if maker and is_scaled else loss

    def watched(self) -> Mapping[str, Array]:
        """A step that returns no number gives the losses that it went backward from."""
        leaves = [] if self.result is None else private.named_leaves("result", self.result)
        named = [pair for pair in leaves if _is_number(pair[1])]
        if not named:
            losses = filter(_is_number, self.watcher.losses())
            named = [(f"loss{k or ''}", loss) for k, loss in enumerate(losses)]
        found = {
            name: np.array(each.item() if isinstance(each, torch.Tensor) else each)
            for name, each in named
        }
        if self._mode.watch:
            found |= self._mode.watched_in(self.run(thorough=False))
        return found

    def all_finite(self) -> bool:
        return self.watcher.surely_all_finite()

    def suspects(self) -> Mapping[str, NonFinite]:
        if self.watcher.surely_healthy(self._returned()):
            return {}
        bad = self._trace.memory.check([*self._results, *self._state])
        names = (self._names.tensors.get(id(self._state.get(value))) for value in bad)
        counts = (count_non_finite(tensors.to_host(value.tensor)) for value in bad)
        pairs = zip(names, counts, strict=True)
        return {name or f"result {k}": each for k, (name, each) in enumerate(pairs) if each}

    def run(self, thorough: bool) -> Run:
        if self._site is None:
            return self._unwatched_failure()
        results = [] if self.error else self._results
        description = Description(self._trace, self._names, self._feeds, self._state)
        run = description.to_run(results)
        if self.error is not None:
            event, error = self._trace.failed, self.watcher.op_error
            is_ours = error and str(error).partition("\n")[0] in str(self.error)
            node = description.nodes_of[event] if event and is_ours else self._raising_node(run)
            run.error = Failure(type(self.error).__name__, str(self.error), node)
        elif isinstance(self._mode, Profile):
            run = RunBuilder().build(run.graph, run.fetches, run.feeds)
            run.timings = description.timings
        return run

    def _unwatched_failure(self) -> Run:
        note = "This step was not watched, so its tensors are gone. `run -f` watches every step."
        run = RunBuilder().build(
            Graph([]), self._step.fetch_names(), self._step.feeds(), notes=[note]
        )
        run.error = Failure(type(self.error).__name__, str(self.error), self._raising_node(run))
        return run

    def _raising_node(self, run: Run) -> str:
        """Adds a node that stands for Python code that raised outside any op."""
        frames = traceback.walk_tb(self.error.__traceback__ if self.error else None)
        stack = stack_of((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)
        run.graph = graph_with_sources(
            [*run.graph.nodes.values(), Node("(raise)", "Python", stack=stack)], TRANSLATION
        )
        return "(raise)"


def _is_number(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return tensors.is_readable(item) and item.numel() == 1
    return isinstance(item, float)


def _is(event: Event, name: str) -> bool:
    return event.operator is not None and event.operator.name == name


def _found_inf(unscale: Event) -> bool:
    flag = unscale.outputs[-1]
    return flag.tensor is None or bool(flag.tensor.item())
