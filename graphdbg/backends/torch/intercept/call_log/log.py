"""The short record of a step that is all a replay needs, within a bound on its memory."""

import copy
import weakref
from collections.abc import Iterable
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import Parameter

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.containers import ATOMS, named_tensors, tensors_in
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.intercept.call_log.arguments import Freezer, frozen_array, remaking
from graphdbg.backends.torch.intercept.call_log.entries import (
    GRADIENTS,
    UPDATED_WEIGHTS,
    WEIGHTS,
    CallKind,
    Entry,
    External,
    Produced,
    is_a_parameter,
    orphaned_bytes,
    reached_by_gradients,
    results_of,
    with_ancestors,
)
from graphdbg.backends.torch.intercept.call_log.environment import Environment, environment
from graphdbg.backends.torch.intercept.call_log.externals import ALWAYS_COPIED_BYTES, Externals
from graphdbg.backends.torch.intercept.call_log.module_snapshot import ModuleSnapshot
from graphdbg.backends.torch.intercept.function_mode import Heard
from graphdbg.backends.torch.replay.trace.schemas import Operator
from graphdbg.backends.torch.replay.trace.sites import CallStack

_HEAVY_BYTES = 1 << 24
_FULL_BYTES = 3 << 23
"""Of memory that the program would not use without the log."""
_MOST_BYTES_KEPT = 1 << 26
_MOST_FEEDS = 10_000
_MOST_SHARED_SNAPSHOTS = 16
_Tensor = torch.Tensor
_SIMPLE_TYPES = ATOMS.union(tensors.PLAIN_TYPES)
COLLECTIVE = Operator("collective", "c10d", arguments=("tensors",))

_INLINE = (CallKind.FUNCTION, CallKind.GRAPH)


def _note_weights(entry: Entry) -> None:
    entry.lineage |= WEIGHTS
    entry.awaits_backward = entry.environment.has_grad


def _are_atoms(items: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, items))


def _is_of_a_custom_function(tensor: Any) -> bool:
    return isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)


class CallLog(Externals):
    """Those of its methods that look at tensors run inside `Step.internal`."""

    def __init__(self, earlier: EarlierSteps) -> None:
        self._count = 0
        self._latest: dict[int, ModuleSnapshot] = {}
        """By the id of the module, for a later call to share."""
        self._is_inline = True
        self._made: dict[int, Produced] = {}
        super().__init__(earlier)

    def _clear(self) -> None:
        self.entries: list[Entry] = []
        self.snapshots: list[ModuleSnapshot] = []
        self.has_used_updated_weights = False
        self._first_number = self._count + 1
        self._next_look = _FULL_BYTES
        self.may_be_full = False
        super()._clear()

    def restart(self, next_module: Any = None) -> None:
        """Forgets all but what a later backward pass may go through, such as a GAN's generator."""
        if len(self._latest) > _MOST_SHARED_SNAPSHOTS:
            self.stop_sharing()
        for key, snapshot in list(self._latest.items()):
            if not (snapshot.root is next_module or snapshot.is_small):
                del self._latest[key]
        self._made = {
            key: made
            for key, made in self._made.items()
            if made.entry.awaits_backward and made.tensor() is not None
        }
        if self._feeds:
            self._feeds = {key: feed for key, feed in self._feeds.items() if feed[0]() is not None}
        self._clear()
        if self._made and _is_too_much_to_carry(
            with_ancestors(x.entry for x in self._made.values())
        ):
            self._made = {}

    def take_batch(self, given: Any) -> Produced | None:
        """Takes out the last call, if that has only made this tensor of an array."""
        made = self._made.get(id(given))
        if made is None or made() is not given or made.entry not in self.entries[-1:]:
            return None
        entry = made.entry
        if entry.sources or entry.held or np.ndarray not in map(type, entry.args):
            return None
        del self._made[id(given)], self.entries[-1]
        return made

    def put_back(self, batch: Produced) -> None:
        self._made[id(batch())] = batch
        self._append(batch.entry)

    def stop_sharing(self) -> None:
        self._latest = {}

    def drop(self, lineage: int) -> None:
        """Between steps, forgets the calls that come from that. Those that made a batch stay."""
        self.entries = [each for each in self.entries if not each.lineage & lineage]
        self.snapshots = [each.snapshot for each in self.entries if each.snapshot]
        self._made = {
            key: made
            for key, made in self._made.items()
            if made.entry.awaits_backward or not made.entry.lineage & lineage
        }
        is_state = (
            x.is_weight or x.follows_weights or x.gradient_of is not None for x in self.held
        )
        self.held = [each for each, drops in zip(self.held, is_state, strict=True) if not drops]
        self._current = {id(each.tensor): each for each in self.held}
        self._by_storage = {
            k: x for k, x in self._by_storage.items() if id(x[0].tensor) in self._current
        }
        self.values_before, self.has_used_updated_weights, self._has_written = {}, False, False

    def can_be_kept(self, more_bytes: int) -> bool:
        """Through the next step. An update that overwrote weights needs its gradients too."""
        are_lost = any(x.is_stale and self._earlier.have_updated(x.tensor) for x in self.held)
        return not are_lost and self._bytes_held + more_bytes <= _MOST_BYTES_KEPT

    def kept(self) -> "CallLog":
        """A copy that a restart leaves whole. It lets go of the gradients, which a replay makes."""
        for held in self.held:
            if held.gradient_of is not None:
                held.tensor = torch.empty_like(held.tensor, device="meta")
        return copy.copy(self)

    @property
    def is_heavy(self) -> bool:
        """Whether it holds large batches."""
        return self._bytes_held > _HEAVY_BYTES

    def is_full(self) -> bool:
        """Whether it takes too much memory. What the program holds anyway does not count."""
        is_forced, self.may_be_full = self._next_look < 0, False
        self._next_look = self._own_bytes + self._bytes_held + _FULL_BYTES // 3
        return is_forced or self._own_bytes + sum(orphaned_bytes(self.held)) > _FULL_BYTES

    def make_full(self) -> None:
        """So that it lets go of what it can before the next call, as when memory has run out."""
        self._next_look, self.may_be_full = -1, True

    def live_tensors(self) -> list[Any]:
        return [x for made in self._made.values() if (x := made.tensor()) is not None]

    def live_inline_results(self, but_from: int = 0) -> list[Any]:
        return [
            tensor
            for made in self._made.values()
            if not (made.entry.snapshot or made.entry.lineage & but_from)
            if (tensor := made.tensor()) is not None
        ]

    def made(self, tensor: Any) -> Produced | None:
        found = self._made.get(id(tensor))
        return found if found is not None and found.tensor() is tensor else None

    @property
    def awaits_backward(self) -> bool:
        """Whether a result of this call log's own entries could still go into a backward pass."""
        first = self._first_number
        for made in self._made.values():
            if (
                made.entry.awaits_backward
                and made.entry.number >= first
                and made.tensor() is not None
            ):
                return True
        return False

    def is_abandoned(self, entry: Entry) -> bool:
        """Whether no backward pass can reach it any more."""
        roots = (x.entry for x in self._made.values() if x.requires_grad and x.tensor() is not None)
        return entry not in (reached_by_gradients if entry.awaits_backward else with_ancestors)(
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
            if (made := self.made(tensor)) and not made.entry.from_weights:
                made.feed = self.feed_name(tensor)

    def add(
        self, callee: Any, args: Any, kwargs: Any, frame: FrameType | None, around: Environment
    ) -> Entry:
        """A torch function, unless its `kind` is changed."""
        entry = Entry(callee, 0, CallStack(frame), around, [], {})
        entry.args = self._frozen(entry, args, frame)
        if kwargs:
            values = self._frozen(entry, kwargs.values(), frame)
            entry.kwargs = dict(zip(kwargs, values, strict=True))
        # `state_dict` detaches each buffer in turn, and one launch can then copy them all.
        if self._uncopied and callee is not _Tensor.detach:
            self._make_copies()
        self._count = entry.number = self._count + 1  # an argument may have added an entry too
        self._append(entry)
        return entry

    def add_usual(
        self, callee: Any, args: Any, kwargs: Any, frame: FrameType, around: Environment
    ) -> Entry | None:
        """As `add`, but sooner, for a call that takes only numbers, arrays and logged activations.

        For any other it gives None, and has changed nothing.
        """
        frozen, sources, lineage, awaits_backward = [], [], 0, False
        for item in args:
            if type(item) is _Tensor:
                made = self._made.get(id(item))
                requires_grad = item.requires_grad
                if made is None or (requires_grad and item.is_leaf) or made() is not item:
                    return None
                if requires_grad:
                    if not made.requires_grad:
                        return None
                    awaits_backward = made.entry.awaits_backward or awaits_backward
                lineage |= made.entry.lineage
                sources.append(item := made)
            elif type(item) in ATOMS or (type(item) is tuple and _are_atoms(item)):
                pass
            elif type(item) is np.ndarray:
                item = frozen_array(item)
            else:
                return None
            frozen.append(item)
        if self.may_be_full or (
            kwargs and (kwargs.get("inplace") or not _are_atoms(kwargs.values()))
        ):
            return None
        self._count = number = self._count + 1
        sources = frozen if len(sources) == len(frozen) else sources  # one object less to collect
        entry = Entry(callee, number, CallStack(frame), around, sources, kwargs, frozen, lineage)
        entry.awaits_backward = awaits_backward and around.has_grad
        self._append(entry)
        return entry

    def _append(self, entry: Entry) -> None:
        if entry.lineage & UPDATED_WEIGHTS:
            self.has_used_updated_weights = True
        self._own_bytes += entry.size + entry.environment.size
        self.may_be_full = self._own_bytes + self._bytes_held > self._next_look
        self.entries.append(entry)

    def add_code(self, kind: CallKind, callee: Any, heard: Heard, around: Environment) -> Entry:
        """A call that runs more than one op."""
        self._early_copies.clear()  # a module may write unannounced
        had_used_updated_weights, self._is_inline = self.has_used_updated_weights, kind in _INLINE
        try:
            entry = self.add(callee, heard.args, heard.kwargs, heard.frame, around)
            if kind is CallKind.MODULE:
                snapshot = self._latest.get(id(callee))
                if not (snapshot and snapshot.is_current()):
                    snapshot = self._latest[id(callee)] = ModuleSnapshot(callee)
                    entry.size += snapshot.size
                    self._own_bytes += snapshot.size
                if snapshot.has_state:
                    keep = partial(self._keep_if_known, entry, heard.frame)
                    snapshot = snapshot.with_state(self._hold, keep)
                    self._make_copies()
                entry.snapshot = snapshot
                self.snapshots.append(snapshot)
                if snapshot.has_weights:
                    _note_weights(entry)
        finally:
            self._is_inline = True
        entry.kind = kind
        if kind is not CallKind.FUNCTION:
            entry.lineage &= ~UPDATED_WEIGHTS
            self.has_used_updated_weights = had_used_updated_weights
        return entry

    def _frozen(self, entry: Entry, items: Iterable[Any], frame: FrameType | None) -> list[Any]:
        frozen = []
        for item in items:
            kind = type(item)
            if kind is _Tensor or kind is Parameter:
                item = self._keep(entry, frame, item)
            elif kind in ATOMS:
                pass
            elif (kind is tuple or kind is list) and _SIMPLE_TYPES.issuperset(map(type, item)):
                item = kind(self._frozen(entry, item, frame))
            else:
                with private.Quiet():
                    item = Freezer(partial(self._keep, entry, frame)).freeze(item, depth=2)
            frozen.append(item)
        return frozen

    def _keep(self, entry: Entry, frame: FrameType | None, tensor: Any) -> Produced | External:
        """Makes the tensor one of the entry's inputs."""
        made = self._made.get(id(tensor))
        requires_grad = tensor.requires_grad
        if made is None or made.tensor() is not tensor:
            if type(tensor) in tensors.PLAIN_TYPES:
                return self._keep_external(entry, tensor)
            with private.Quiet():
                if (made := self._made_unheard(tensor, frame)) is None:
                    return self._keep_external(entry, tensor)
        elif requires_grad and not made.requires_grad and _is_of_a_custom_function(tensor):
            return self._keep_external(entry, tensor)  # no entry has the gradient of its `apply`
        entry.sources.append(made)
        entry.lineage |= made.entry.lineage
        if requires_grad:
            if tensor.is_leaf:
                entry.takes_a_leaf = True
                _note_weights(entry)
            elif made.entry.awaits_backward:
                entry.awaits_backward = entry.environment.has_grad
        return made

    def _keep_if_known(self, entry: Entry, frame: FrameType, tensor: Any) -> Any:
        """A module may have put activations aside, which are of no use to a replay."""
        is_known = tensor.is_leaf or self.made(tensor)
        return self._keep(entry, frame, tensor) if is_known else tensor

    def _keep_external(self, entry: Entry, tensor: Any) -> External:
        held = self._hold(tensor)
        entry.held = entry.held or []
        entry.held.append(held)  # type: ignore[attr-defined]
        held.is_inline |= self._is_inline
        if held.is_weight:
            _note_weights(entry)
            if self._earlier.have_updated(tensor):
                entry.lineage |= UPDATED_WEIGHTS
        if held.gradient_of is not None:
            entry.lineage |= GRADIENTS
        return held

    def _made_unheard(self, tensor: Any, frame: FrameType | None) -> Produced | None:
        """No mode hears a tensor being wrapped in a subclass, so that call is logged afterwards."""
        remade = remaking(tensor)
        if remade is None or not any(map(self.made, remade[1])):
            return None
        around = environment(tensor.requires_grad, None)
        self.finish(self.add(*remade, None, frame, around), tensor)
        return self.made(tensor)

    def finish(self, entry: Entry, result: Any, written: Iterable[External] = ()) -> None:
        """Notes the entry's results."""
        if type(result) is _Tensor and entry.snapshot is None:
            has_gradient = result.requires_grad
            if id(result) not in self._current:
                self._note_made(result, entry, 0, has_gradient)
        else:
            has_gradient = False
            for index, tensor in enumerate(results_of(entry, result)):
                has_gradient |= (requires_grad := tensor.requires_grad)
                if not (id(tensor) in self._current or is_a_parameter(tensor)):
                    self._note_made(tensor, entry, index, requires_grad)
        if not has_gradient:
            entry.awaits_backward = False
        if entry.held or written or (entry.snapshot and entry.snapshot.held):
            self._note_writes(entry, written)

    def _note_made(self, tensor: Any, entry: Entry, index: int, requires_grad: bool) -> None:
        made = self._made[id(tensor)] = Produced(tensor)
        made.entry, made.index, made.requires_grad = entry, index, requires_grad
        made.feed = ""

    def _note_writes(self, entry: Entry, written: Iterable[External]) -> None:
        state = entry.snapshot.held if entry.snapshot else ()
        for held in (*entry.held, *state, *written):
            if held.version != (version := private.version_of(held.tensor)):
                held.version = version
                if not held.is_written and held.gradient_of is None:
                    held.is_written, held.is_stale = True, held.copy is None
                    self._earlier.write_to_inputs |= held.is_stale and not held.is_weight

    def add_collective(self, given: Any, result: Any, frame: FrameType) -> None:
        """Afterwards. Each tensor that it took or gave counts as one of its results."""
        taken = [x for x in tensors_in(given) if self.made(x) or id(x) in self._current]
        plain = (x for x in tensors_in([given, result]) if tensors.can_be_copied(x))
        touched = [x for x in plain if not (x.requires_grad or id(x) in self._gradients)]
        # One that returns something may still be at work, and its tensors are read later.
        is_small = sum(each.nbytes for each in touched) <= ALWAYS_COPIED_BYTES
        real = [each.clone() for each in touched] if result is None and is_small else touched
        self.add_unrepeatable(COLLECTIVE, taken, touched, real, frame)

    def add_unrepeatable(
        self, op: Operator, taken: list[Any], given: list[Any], real: list[Any], frame: Any
    ) -> Entry:
        """Work that a replay leaves out, and whose `real` results it uses for the `given` ones."""
        heard = Heard(list, taken, {}, frame)
        entry = self.add_code(CallKind.UNREPEATABLE, (op, real), heard, environment(False, None))
        for index, tensor in enumerate(given):
            self._note_made(tensor, entry, index, requires_grad=False)
        return entry

    def finish_backward(self, entry: Entry) -> list[Entry]:
        """Returns the entries that the gradients went through. `autograd.grad` may be the entry."""
        reached = reached_by_gradients([entry])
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
            if held.is_weight or (held.is_inline and is_a_parameter(held.tensor))
        }
        # A leaf that was made in this step and gets a gradient is a weight from now on.
        for made in [x for each in reached if each.takes_a_leaf for x in each.sources]:
            leaf = made.tensor()
            if leaf is not None and leaf.is_leaf and leaf.requires_grad and self.made(leaf) is made:
                del self._made[id(leaf)]
                self.hold(leaf)
        return list(reached)

    def first_trained_weight(self) -> Any:
        in_modules = (each for snapshot in self.snapshots for each in snapshot.parameters())
        inline = (held.tensor for held in self.held if held.is_weight)
        return next((each for each in chain(in_modules, inline) if each.requires_grad), None)

    def weights(self) -> list[Any]:
        found = [each for state in dict.fromkeys(self.snapshots) for each in state.parameters()]
        found += [held.tensor for held in self.held if held.is_weight]
        return list({id(each): each for each in found}.values())


def _is_too_much_to_carry(entries: list[Entry]) -> bool:
    """One batch is allowed, however large."""
    own = sum(each.size + each.environment.size for each in entries)
    held = [x for each in entries for x in each.held]
    own += sum(each.copy.nbytes for each in held if each.copy is not None)
    if own + sum(x.tensor.nbytes for x in held if tensors.is_readable(x.tensor)) <= _FULL_BYTES:
        return False
    return own + sum(sorted(orphaned_bytes(held))[:-1]) > 2 * _FULL_BYTES
