"""The short record of a step that is all a replay needs.

Each entry is one call that the program made outside any module: a torch function, an outermost
module, a compiled graph, or `backward`. It names the results of earlier entries without holding
them, so the call log keeps no activation alive.
"""

import weakref
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.containers import named_tensors, tensors_of
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations.keras import private as keras
from graphdbg.backends.torch.intercept.call_log.arguments import Freezer
from graphdbg.backends.torch.intercept.call_log.environment import Environment
from graphdbg.backends.torch.intercept.call_log.module_snapshot import ModuleSnapshot
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.model.ordering import reachable

_ALWAYS_COPIED_BYTES = 1 << 16
_COPY_ROOM_BYTES = 1 << 24
"""For copies of larger tensors, in one step."""
_MOST_CARRIED = 10_000


class Kind(Enum):
    FUNCTION = auto()
    MODULE = auto()
    GRAPH = auto()
    BACKWARD = auto()
    COLLECTIVE = auto()
    """Its callee is the list of what it really gave, since a replay must not communicate."""


class External:
    """A tensor that no entry made."""

    __slots__ = (
        "copy",
        "feed",
        "gradient_of",
        "is_inline",
        "is_scratch",
        "is_stale",
        "is_written",
        "requires_grad",
        "tensor",
        "version",
        "was_lazy",
    )

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.requires_grad: bool = tensor.requires_grad
        self.version = private.version_of(tensor)
        self.was_lazy: bool = torch.nn.parameter.is_lazy(tensor)
        self.copy: Any = None
        """Its value when the step first used it."""
        self.is_inline = False
        """An op outside any module took it."""
        self.is_scratch = False
        """It is a GradScaler's."""
        self.is_written = False
        self.is_stale = False
        """It was written, and there was no room for a copy."""
        self.gradient_of: Any = None
        self.feed = ""
        """Its name, if the step was given it."""

    @property
    def is_weight(self) -> bool:
        tensor = self.tensor
        if tensor.requires_grad and tensor.is_leaf:
            return True
        # Keras makes parameters of its seeds, counters and metrics too.
        return isinstance(tensor, torch.nn.Parameter) and not keras.is_in_use()


class Produced:
    """One result of an entry."""

    __slots__ = ("entry", "index", "requires_grad", "tensor")

    def __init__(self, entry: "Entry", index: int, tensor: Any) -> None:
        self.entry, self.index = entry, index
        self.tensor = weakref.ref(tensor)
        self.requires_grad: bool = tensor.requires_grad


class Entry:
    __slots__ = (
        "arguments",
        "awaits_backward",
        "callee",
        "environment",
        "error",
        "from_gradients",
        "from_weights",
        "held",
        "kind",
        "losses",
        "number",
        "snapshot",
        "sources",
        "stack",
    )  # fmt: skip

    def __init__(
        self, kind: Kind, callee: Any, number: int, stack: CallStack, environment: Environment
    ) -> None:
        self.kind, self.callee, self.number = kind, callee, number
        self.stack, self.environment = stack, environment
        self.arguments: Any = None
        self.sources: list[Produced] = []
        self.held: list[External] = []
        self.losses: list[Produced | External | None] = []
        """Of a backward pass, as they were before any scaling."""
        self.snapshot: ModuleSnapshot | None = None
        self.error: Exception | None = None
        self.from_gradients = self.from_weights = self.awaits_backward = False


def is_compiled(entry: Entry) -> bool:
    modules = entry.snapshot.modules() if entry.snapshot else ()
    return entry.kind is Kind.GRAPH or any(map(private.is_compiled, modules))


def results_of(entry: Entry, result: Any) -> list[Any]:
    """With the losses that Keras's layers have kept aside."""
    variables = entry.snapshot and entry.snapshot.variables
    return tensors_of([result, variables.losses()] if variables else result)


def with_ancestors(entries: Iterable[Entry]) -> list[Entry]:
    found = reachable(entries, lambda entry: [made.entry for made in entry.sources])
    return sorted(found, key=lambda entry: entry.number)


class CallLog:
    """Its methods must be called in a `private.Quiet` block."""

    def __init__(self, earlier: EarlierSteps) -> None:
        self._earlier = earlier
        self._count = 0
        self._made: dict[int, Produced] = {}
        self._feeds: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._clear()

    def _clear(self) -> None:
        self.entries: list[Entry] = []
        self.held: list[External] = []
        self.snapshots: list[ModuleSnapshot] = []
        self.values_before: dict[int, Any] = {}
        """Copies of weights that the step has written since, by id."""
        self.bytes_held = 0
        self.copy_room: float = _COPY_ROOM_BYTES
        self._current: dict[int, External] = {}
        self._by_storage: dict[int, list[External]] = {}
        self._gradients: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def restart(self) -> None:
        """Forgets all but what a later backward pass may go through, such as a GAN's generator."""
        waiting = {key: made for key, made in self._live() if made.entry.awaits_backward}
        is_short = len(with_ancestors(made.entry for made in waiting.values())) <= _MOST_CARRIED
        self._made = waiting if is_short else {}
        self._feeds = {key: feed for key, feed in self._feeds.items() if feed[0]() is not None}
        self._clear()

    def _live(self) -> Iterator[tuple[int, Produced]]:
        return (pair for pair in self._made.items() if pair[1].tensor() is not None)

    def made(self, tensor: Any) -> Produced | None:
        found = self._made.get(id(tensor))
        return found if found is not None and found.tensor() is tensor else None

    @property
    def awaits_backward(self) -> bool:
        """Whether a result of this call log's own entries could still go into a backward pass."""
        first = self.entries[0].number if self.entries else self._count + 1
        return any(m.entry.awaits_backward and m.entry.number >= first for _, m in self._live())

    def is_abandoned(self, entry: Entry) -> bool:
        return entry not in with_ancestors(made.entry for _, made in self._live())

    @property
    def last_error(self) -> Exception | None:
        return self.entries[-1].error if self.entries else None

    @property
    def has_heard(self) -> bool:
        return self._count > 0

    def name_feeds(self, name: str, nest: Any) -> None:
        for full_name, tensor in named_tensors(name, nest):
            if not self.feed_name(tensor):
                self._feeds[id(tensor)] = (weakref.ref(tensor), full_name)

    def feed_name(self, tensor: Any) -> str:
        reference, name = self._feeds.get(id(tensor), (None, ""))
        return name if reference and reference() is tensor else ""

    def is_scratch(self, tensor: Any) -> bool:
        """Whether it is no state, although it outlasts the step."""
        held = self._current.get(id(tensor))
        return bool(
            self.feed_name(tensor) or (held and (held.is_scratch or held.gradient_of is not None))
        )

    def note_gradient(self, gradient: Any, weight: Any) -> None:
        self._gradients[id(gradient)] = (weakref.ref(gradient), weight)

    def hold(self, tensor: Any) -> External:
        held = self._current.get(id(tensor))
        if held is not None and held.version == private.version_of(tensor):
            return held
        held = self._current[id(tensor)] = External(tensor)
        self.held.append(held)
        held.feed = self.feed_name(tensor)
        reference, weight = self._gradients.get(id(tensor), (None, None))
        if reference and reference() is tensor:
            held.gradient_of = weight
        elif tensors.is_readable(tensor):
            self._by_storage.setdefault(private.storage_key(tensor), []).append(held)
            if not held.is_weight:
                self.bytes_held += tensor.nbytes
                # A module may write to it unannounced. The first step shows whether one does.
                is_cautious = self._earlier.write_to_inputs or not self._earlier.count
                if is_cautious or tensor.nbytes <= _ALWAYS_COPIED_BYTES:
                    self._copy(held)
        return held

    def _copy(self, held: External) -> None:
        tensor = held.tensor
        is_free = tensor.nbytes <= _ALWAYS_COPIED_BYTES
        if (
            held.copy is None
            and (is_free or tensor.nbytes <= self.copy_room)
            and tensors.has_memory(tensor)
        ):
            held.copy = tensor.detach().clone()
            self.copy_room -= 0 if is_free else tensor.nbytes

    def held_under(self, tensor: Any) -> list[External]:
        """The tensors from outside that share its memory."""
        is_known = tensors.is_readable(tensor)
        return self._by_storage.get(private.storage_key(tensor), []) if is_known else []

    def before_write(self, targets: list[External]) -> None:
        for held in targets:
            if not held.is_written:
                self._copy(held)
                held.is_written, held.is_stale = True, held.copy is None
            if held.is_weight and held.copy is not None:
                self.values_before.setdefault(id(held.tensor), held.copy)

    def keep_values(self, weights: Iterable[Any]) -> None:
        for weight in weights:
            if id(weight) not in self.values_before and tensors.can_be_copied(weight):
                self.values_before[id(weight)] = weight.detach().clone()

    def add(
        self,
        kind: Kind,
        callee: Any,
        arguments: Any,
        frame: FrameType | None,
        environment: Environment,
    ) -> Entry:
        self._count += 1
        entry = Entry(kind, callee, self._count, CallStack(frame), environment)
        is_inline = kind is Kind.FUNCTION or kind is Kind.GRAPH

        def keep(tensor: Any) -> Produced | External:
            if (made := self.made(tensor)) is not None:
                entry.sources.append(made)
                return made
            entry.held.append(held := self.hold(tensor))
            held.is_inline |= is_inline
            return held

        entry.arguments = Freezer(keep).freeze(arguments)
        has_weights = takes_gradients = comes_from_weights = awaits_backward = False
        for held in entry.held:  # in plain loops, since this runs for every inline op
            has_weights = has_weights or held.is_weight
            takes_gradients = takes_gradients or held.gradient_of is not None
        for made in entry.sources:
            comes_from_weights = comes_from_weights or made.entry.from_weights
            takes_gradients = takes_gradients or made.entry.from_gradients
            awaits_backward = awaits_backward or (made.requires_grad and made.entry.awaits_backward)
        if kind is Kind.MODULE:
            entry.snapshot = ModuleSnapshot(callee, self.hold)
            self.snapshots.append(entry.snapshot)
            has_weights = has_weights or entry.snapshot.has_weights
        entry.from_weights = has_weights or comes_from_weights
        entry.from_gradients = takes_gradients
        entry.awaits_backward = environment.has_grad and (has_weights or awaits_backward)
        self.entries.append(entry)
        return entry

    def finish(self, entry: Entry, result: Any, written: Iterable[External] = ()) -> bool:
        """Notes the entry's results, and returns whether it had any."""
        results = results_of(entry, result)
        for index, tensor in enumerate(results):
            if id(tensor) not in self._current and not isinstance(tensor, torch.nn.Parameter):
                self._made[id(tensor)] = Produced(entry, index, tensor)
        entry.awaits_backward = entry.awaits_backward and any(t.requires_grad for t in results)
        state = entry.snapshot.held if entry.snapshot else ()
        for held in (*entry.held, *state, *written):
            if held.version != (version := private.version_of(held.tensor)):
                held.version = version
                if not held.is_written and held.gradient_of is None:
                    held.is_written, held.is_stale = True, held.copy is None
                    self._earlier.write_to_inputs |= held.is_stale and not held.is_weight
        return bool(results)

    def add_collective(
        self, given: Any, result: Any, frame: FrameType, environment: Environment
    ) -> None:
        """Afterwards. Each tensor that it took or gave counts as one of its results."""
        taken = [x for x in tensors_of(given) if self.made(x) or id(x) in self._current]
        plain = (x for x in tensors_of([given, result]) if tensors.can_be_copied(x))
        touched = [x for x in plain if not (x.requires_grad or id(x) in self._gradients)]
        # One that returns something may still be at work, and its tensors are read later.
        is_small = sum(each.nbytes for each in touched) <= _ALWAYS_COPIED_BYTES
        real = [each.clone() for each in touched] if result is None and is_small else touched
        entry = self.add(Kind.COLLECTIVE, real, (tuple(taken), {}), frame, environment)
        self._made.update((id(x), Produced(entry, index, x)) for index, x in enumerate(touched))

    def finish_backward(self, entry: Entry) -> list[Entry]:
        """Returns the entries that the gradients went through."""
        reached = reachable(
            [entry], lambda each: [m.entry for m in each.sources if m.requires_grad]
        )
        for each in reached:
            each.awaits_backward = False
        # The next micro-batch may refill the same buffers through NumPy, which nothing announces.
        self._current = {
            key: held
            for key, held in self._current.items()
            if held.is_weight or (held.is_inline and isinstance(held.tensor, torch.nn.Parameter))
        }
        return list(reached)

    def weights(self) -> list[Any]:
        found = [each for state in self.snapshots for each in state.parameters()]
        found += [held.tensor for held in self.held if held.is_weight]
        return list({id(each): each for each in found}.values())
