"""The short record of a step that is all a replay needs.

Each entry is one call that the program made outside any module: a torch function, an outermost
module, a compiled graph, or `backward`. It names the results of earlier entries without holding
them, so the call log keeps no activation alive.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from types import FrameType
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.containers import named_tensors, tensors_in
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations import layers
from graphdbg.backends.torch.intercept.call_log.arguments import Freezer, remaking
from graphdbg.backends.torch.intercept.call_log.environment import Environment, environment
from graphdbg.backends.torch.intercept.call_log.module_snapshot import ModuleSnapshot
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.model.ordering import reachable

_ALWAYS_COPIED_BYTES = 1 << 16
_COPY_ROOM_BYTES = 1 << 24
"""For copies of larger tensors, in one step."""
_HEAVY_BYTES = 1 << 24
_FULL_BYTES = 3 << 23
"""Of memory that the program would not use without the log."""
_ENTRY_BYTES = 1500
_MOST_FEEDS = 10_000


class CallKind(Enum):
    FUNCTION = auto()
    MODULE = auto()
    GRAPH = auto()
    BACKWARD = auto()
    COLLECTIVE = auto()
    """Its callee is the list of what it really gave, since a replay must not communicate."""


@dataclass(eq=False, slots=True)
class External:
    """A tensor that no entry made."""

    tensor: Any
    requires_grad: bool
    version: int
    was_lazy: bool
    feed: str
    """Its name, if the step was given it."""
    copy: Any = None
    """Its value when the step first used it."""
    gradient_of: Any = None
    is_inline: bool = False
    """An op outside any module took it."""
    is_scratch: bool = False
    """It is a GradScaler's."""
    is_written: bool = False
    is_stale: bool = False
    """It was written, and there was no room for a copy."""
    follows_weights: bool = False
    """It was written from the updated weights, as their moving average is."""

    @property
    def is_weight(self) -> bool:
        tensor = self.tensor
        if tensor.requires_grad and tensor.is_leaf:
            return True
        return isinstance(tensor, torch.nn.Parameter) and not layers.are_in_use()


@dataclass(eq=False, slots=True)
class Produced:
    """One result of an entry."""

    entry: "Entry"
    index: int
    tensor: weakref.ref[Any]
    requires_grad: bool


@dataclass(eq=False, slots=True, repr=False)
class Entry:
    kind: CallKind
    callee: Any
    stack: CallStack
    environment: Environment
    size: int
    """Roughly, in bytes, without the tensors that it holds."""
    number: int = 0
    arguments: Any = None
    sources: list[Produced] = field(default_factory=list)
    held: list[External] = field(default_factory=list)
    losses: Sequence[Produced | External | None] = ()
    """Of a backward pass, as they were before any scaling."""
    snapshot: ModuleSnapshot | None = None
    has_raised: bool = False
    awaits_backward: bool = False
    from_gradients: bool = False
    from_weights: bool = False
    from_updated_weights: bool = False
    """By inline calls alone, and from weights that are being trained."""


def is_compiled(entry: Entry) -> bool:
    modules = entry.snapshot.modules() if entry.snapshot else ()
    return entry.kind is CallKind.GRAPH or any(map(private.is_compiled, modules))


def results_of(entry: Entry, result: Any) -> list[Any]:
    """With the losses that layers have kept aside."""
    variables = entry.snapshot and entry.snapshot.variables
    return tensors_in([result, variables.losses()] if variables else result, is_a_result=True)


def with_ancestors(entries: Iterable[Entry]) -> list[Entry]:
    found = reachable(entries, lambda entry: [made.entry for made in entry.sources])
    return sorted(found, key=lambda entry: entry.number)


def _reached_by_gradients(entries: Iterable[Entry]) -> set[Entry]:
    return reachable(entries, lambda each: [m.entry for m in each.sources if m.requires_grad])


def _orphaned_bytes(held: Iterable[External]) -> list[int]:
    """The size of each storage that only these keep alive."""
    by_storage: dict[int, list[External]] = {}
    for each in dict.fromkeys(held):
        if tensors.is_readable(each.tensor):
            by_storage.setdefault(private.storage_key(each.tensor), []).append(each)
    sizes = []
    for key, sharing in by_storage.items():
        holders = Counter(id(each.tensor) for each in sharing)
        # The count of references includes the argument, and that of users the storage's object.
        size = sharing[0].tensor.untyped_storage().nbytes()
        if private.count_users(key) <= len(holders) + 1 and all(
            sys.getrefcount(each.tensor) <= holders[id(each.tensor)] + 1
            and private.count_owners(each.tensor) == 1
            for each in sharing
        ):
            sizes.append(size)
    return sizes


class CallLog:
    """Those of its methods that look at tensors run inside `Step.internal`."""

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
        self.has_used_updated_weights = False
        self._bytes_held = self._own_bytes = 0
        self._first_number = self._count + 1
        self._next_look = _FULL_BYTES
        self.copy_room: float = _COPY_ROOM_BYTES
        self._current: dict[int, External] = {}
        self._by_storage: dict[int, list[External]] = {}
        self._gradients: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def restart(self) -> None:
        """Forgets all but what a later backward pass may go through, such as a GAN's generator."""
        self._made = {key: made for key, made in self._live() if made.entry.awaits_backward}
        self._feeds = {key: feed for key, feed in self._feeds.items() if feed[0]() is not None}
        self._clear()
        if self._made and _is_too_much_to_carry(
            with_ancestors(x.entry for x in self._made.values())
        ):
            self._made = {}

    def drop_uses_of_updated_weights(self) -> None:
        """Between steps, once they are checked. The calls that made the next batch stay."""
        self.entries = [each for each in self.entries if not each.from_updated_weights]
        self.held = [each for each in self.held if not (each.is_weight or each.follows_weights)]
        self._current = {id(each.tensor): each for each in self.held}
        self._by_storage = {
            k: x for k, x in self._by_storage.items() if id(x[0].tensor) in self._current
        }
        self.values_before, self.has_used_updated_weights = {}, False

    @property
    def is_heavy(self) -> bool:
        """Whether it holds large batches."""
        return self._bytes_held > _HEAVY_BYTES

    @property
    def may_be_full(self) -> bool:
        return self._own_bytes + self._bytes_held > self._next_look

    def is_full(self) -> bool:
        """Whether it takes too much memory. What the program holds anyway does not count."""
        is_forced = self._next_look < 0
        self._next_look = self._own_bytes + self._bytes_held + _FULL_BYTES // 3
        return is_forced or self._own_bytes + sum(_orphaned_bytes(self.held)) > _FULL_BYTES

    def make_full(self) -> None:
        """So that it lets go of what it can before the next call, as when memory has run out."""
        self._next_look = -1

    def live_tensors(self) -> list[Any]:
        return [x for made in self._made.values() if (x := made.tensor()) is not None]

    def _live(self) -> Iterator[tuple[int, Produced]]:
        return (pair for pair in self._made.items() if pair[1].tensor() is not None)

    def made(self, tensor: Any) -> Produced | None:
        found = self._made.get(id(tensor))
        return found if found is not None and found.tensor() is tensor else None

    @property
    def awaits_backward(self) -> bool:
        """Whether a result of this call log's own entries could still go into a backward pass."""
        first = self._first_number
        return any(m.entry.awaits_backward and m.entry.number >= first for _, m in self._live())

    def is_abandoned(self, entry: Entry) -> bool:
        """Whether no backward pass can reach it any more."""
        roots = (made.entry for _, made in self._live() if made.requires_grad)
        return entry not in (_reached_by_gradients if entry.awaits_backward else with_ancestors)(
            roots
        )

    def is_from_updated_weights(self, tensor: Any) -> bool:
        made = self.made(tensor)
        return made.entry.from_updated_weights if made else self._earlier.have_updated(tensor)

    @property
    def has_heard(self) -> bool:
        return self._count > 0

    def name_feeds(self, name: str, nest: Any) -> None:
        if len(self._feeds) > _MOST_FEEDS:
            self._feeds = {key: feed for key, feed in self._feeds.items() if feed[0]() is not None}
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
        held, version = self._current.get(id(tensor)), private.version_of(tensor)
        if held is not None and held.version == version:
            return held
        held = External(
            tensor, tensor.requires_grad, version, is_lazy(tensor), self.feed_name(tensor)
        )
        self._current[id(tensor)] = held
        self.held.append(held)
        reference, weight = self._gradients.get(id(tensor), (None, None))
        if reference and reference() is tensor:
            held.gradient_of = weight
        elif tensors.is_readable(tensor):
            self._by_storage.setdefault(private.storage_key(tensor), []).append(held)
            if not isinstance(tensor, torch.nn.Parameter):
                self._bytes_held += tensor.nbytes
            if not held.is_weight:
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
            if is_free:
                self._own_bytes += tensor.nbytes
            else:
                self.copy_room -= tensor.nbytes

    def held_under(self, tensor: Any) -> list[External]:
        """The tensors from outside that share its memory."""
        is_known = tensors.is_readable(tensor)
        return self._by_storage.get(private.storage_key(tensor), []) if is_known else []

    def before_write(self, targets: list[Any]) -> list[External]:
        """Returns the tensors from outside that are about to change."""
        written = [held for tensor in targets for held in self.held_under(tensor)]
        for held in written:
            if not held.is_written:
                self._copy(held)
                held.is_written, held.is_stale = True, held.copy is None
            if held.is_weight and held.copy is not None:
                self.values_before.setdefault(id(held.tensor), held.copy)
        return written

    def note_following_weights(self, targets: list[Any], is_partial: bool) -> None:
        """They are written from the weights. A single number or a row is only a statistic."""
        for tensor in targets:
            for held in self.held_under(tensor):
                held.follows_weights |= held.is_weight or (tensor.ndim > 0 and not is_partial)

    def keep_values(self, weights: Iterable[Any]) -> None:
        for weight in weights:
            if id(weight) not in self.values_before and tensors.can_be_copied(weight):
                self.values_before[id(weight)] = weight.detach().clone()

    def add(
        self,
        kind: CallKind,
        callee: Any,
        arguments: Any,
        frame: FrameType | None,
        around: Environment,
    ) -> Entry:
        assert private.is_quiet()
        is_inline = kind is CallKind.FUNCTION or kind is CallKind.GRAPH
        size = _ENTRY_BYTES + (around.random.size if around.random else 0)
        entry = Entry(kind, callee, CallStack(frame), around, size)
        has_weights = False

        def keep(tensor: Any) -> Produced | External:
            nonlocal has_weights
            made = self.made(tensor)
            if made is None and type(tensor) not in tensors.PLAIN_TYPES:
                made = self._made_unheard(tensor, frame)
            if made is not None:
                entry.sources.append(made)
                has_weights = has_weights or (tensor.requires_grad and tensor.is_leaf)
                return made
            entry.held.append(held := self.hold(tensor))
            held.is_inline |= is_inline
            return held

        entry.arguments = Freezer(keep).freeze(arguments)
        if kind is CallKind.MODULE:
            entry.snapshot = ModuleSnapshot(callee, self.hold, keep)
            self.snapshots.append(entry.snapshot)
            entry.size += entry.snapshot.size
            has_weights = has_weights or entry.snapshot.has_weights
        takes_gradients = comes_from_weights = from_updated = awaits_backward = False
        for held in entry.held:  # in plain loops, since this runs for every inline op
            if held.is_weight:
                has_weights = True
                from_updated = from_updated or self._earlier.have_updated(held.tensor)
            takes_gradients = takes_gradients or held.gradient_of is not None
        for made in entry.sources:
            comes_from_weights = comes_from_weights or made.entry.from_weights
            from_updated = from_updated or made.entry.from_updated_weights
            takes_gradients = takes_gradients or made.entry.from_gradients
            awaits_backward = awaits_backward or (made.requires_grad and made.entry.awaits_backward)
        entry.from_weights = has_weights or comes_from_weights
        entry.from_updated_weights = from_updated and kind is CallKind.FUNCTION
        entry.from_gradients = takes_gradients
        entry.awaits_backward = around.has_grad and (has_weights or awaits_backward)
        self.has_used_updated_weights |= entry.from_updated_weights
        self._own_bytes += entry.size
        self._count = entry.number = self._count + 1
        self.entries.append(entry)
        return entry

    def _made_unheard(self, tensor: Any, frame: FrameType | None) -> Produced | None:
        """No mode hears a tensor being wrapped in a subclass, so that call is logged afterwards."""
        remade = remaking(tensor)
        if remade is None or not any(map(self.made, remade[1])):
            return None
        around = environment(tensor.requires_grad, None)
        self.finish(self.add(CallKind.FUNCTION, remade[0], (remade[1], {}), frame, around), tensor)
        return self.made(tensor)

    def finish(self, entry: Entry, result: Any, written: Iterable[External] = ()) -> None:
        """Notes the entry's results."""
        results = results_of(entry, result)
        for index, tensor in enumerate(results):
            if id(tensor) not in self._current and not isinstance(tensor, torch.nn.Parameter):
                self._made[id(tensor)] = Produced(
                    entry, index, weakref.ref(tensor), tensor.requires_grad
                )
        entry.awaits_backward = entry.awaits_backward and any(t.requires_grad for t in results)
        state = entry.snapshot.held if entry.snapshot else ()
        for held in (*entry.held, *state, *written):
            if held.version != (version := private.version_of(held.tensor)):
                held.version = version
                if not held.is_written and held.gradient_of is None:
                    held.is_written, held.is_stale = True, held.copy is None
                    self._earlier.write_to_inputs |= held.is_stale and not held.is_weight

    def add_collective(
        self, given: Any, result: Any, frame: FrameType, around: Environment
    ) -> None:
        """Afterwards. Each tensor that it took or gave counts as one of its results."""
        taken = [x for x in tensors_in(given) if self.made(x) or id(x) in self._current]
        plain = (x for x in tensors_in([given, result]) if tensors.can_be_copied(x))
        touched = [x for x in plain if not (x.requires_grad or id(x) in self._gradients)]
        # One that returns something may still be at work, and its tensors are read later.
        is_small = sum(each.nbytes for each in touched) <= _ALWAYS_COPIED_BYTES
        real = [each.clone() for each in touched] if result is None and is_small else touched
        entry = self.add(CallKind.COLLECTIVE, real, (tuple(taken), {}), frame, around)
        for index, tensor in enumerate(touched):
            self._made[id(tensor)] = Produced(entry, index, weakref.ref(tensor), False)

    def finish_backward(self, entry: Entry) -> list[Entry]:
        """Returns the entries that the gradients went through."""
        reached = _reached_by_gradients([entry])
        for each in reached:
            each.awaits_backward = False
            if each.number < self._first_number:  # it was carried over from before a restart
                self.held += each.held
                if each.snapshot:
                    self.snapshots.append(each.snapshot)
        # The next micro-batch may refill the same buffers through NumPy, which nothing announces.
        self._current = {
            key: held
            for key, held in self._current.items()
            if held.is_weight or (held.is_inline and isinstance(held.tensor, torch.nn.Parameter))
        }
        # A leaf that was made in this step and gets a gradient is a weight from now on.
        for made in (made for each in reached for made in each.sources):
            leaf = made.tensor()
            if leaf is not None and leaf.is_leaf and leaf.requires_grad and self.made(leaf):
                del self._made[id(leaf)]
                self.hold(leaf)
        return list(reached)

    def first_trained_weight(self) -> Any:
        in_modules = (each for snapshot in self.snapshots for each in snapshot.parameters())
        inline = (held.tensor for held in self.held if held.is_weight)
        return next((each for each in chain(in_modules, inline) if each.requires_grad), None)

    def weights(self) -> list[Any]:
        found = [each for state in self.snapshots for each in state.parameters()]
        found += [held.tensor for held in self.held if held.is_weight]
        return list({id(each): each for each in found}.values())


def _is_too_much_to_carry(entries: list[Entry]) -> bool:
    """One batch is allowed, however large."""
    own = sum(each.size for each in entries)
    held = [x for each in entries for x in each.held]
    own += sum(each.copy.nbytes for each in held if each.copy is not None)
    if own + sum(x.tensor.nbytes for x in held if tensors.is_readable(x.tensor)) <= _FULL_BYTES:
        return False
    return own + sum(sorted(_orphaned_bytes(held))[:-1]) > 2 * _FULL_BYTES
