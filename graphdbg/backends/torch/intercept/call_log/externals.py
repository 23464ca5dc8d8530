"""The tensors that a step takes from outside, with copies of those that may change."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.intercept.call_log.entries import External, is_a_parameter

ALWAYS_COPIED_BYTES = 1 << 16
_COPY_ROOM_BYTES = 1 << 24
"""For copies of larger tensors, in one step."""
_ROOM_FOR_AN_UPDATE = 5
"""Times the weights: for their copies, and Adam's two moments and temporary tensors."""


class Externals:
    def __init__(self, earlier: EarlierSteps) -> None:
        self._earlier = earlier
        self._feeds: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._uncopied: list[External] = []
        self._clear()

    def _clear(self) -> None:
        self.held: list[External] = []
        self.values_before: dict[int, Any] = {}
        """Copies of weights that the step has written since, by id."""
        self.copy_room: float = _COPY_ROOM_BYTES
        self._early_copies: dict[Hashable, Any] = {}
        """By the identity of a tensor on a device that is expected to need one."""
        self._has_written = False
        self._bytes_held = self._own_bytes = 0
        self._current: dict[int, External] = {}
        self._by_storage: dict[int, list[External]] = {}
        self._gradients: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def feed_name(self, tensor: Any) -> str:
        feed = self._feeds.get(id(tensor))
        return feed[1] if feed and feed[0]() is tensor else ""

    def is_scratch(self, tensor: Any) -> bool:
        """Whether it is no state, although it outlasts the step."""
        held = self._current.get(id(tensor))
        return bool(
            self.feed_name(tensor) or (held and (held.is_scratch or held.gradient_of is not None))
        )

    def note_gradient(self, gradient: Any, weight: Any) -> None:
        self._gradients[id(gradient)] = (weakref.ref(gradient), weight)

    def hold(self, tensor: Any) -> External:
        with private.Unheard():
            held = self._hold(tensor)
            self._make_copies()
        return held

    def _hold(self, tensor: Any) -> External:
        """A copy on a device is left to `_make_copies`."""
        key, version = id(tensor), private.version_of(tensor)
        held = self._current.get(key)
        if held is not None and held.version == version:
            return held
        was_lazy = type(tensor) is not Tensor and is_lazy(tensor)
        feed = self.feed_name(tensor) if key in self._feeds else ""
        held = self._current[key] = External(tensor, tensor.requires_grad, version, was_lazy, feed)
        self.held.append(held)
        if key in self._gradients and self._gradients[key][0]() is tensor:
            held.gradient_of = self._gradients[key][1]
        elif tensors.is_usual(tensor) or tensors.is_readable(tensor):
            self._by_storage.setdefault(private.storage_key(tensor), []).append(held)
            size = tensor.nbytes
            if not is_a_parameter(tensor):
                self._bytes_held += size
            # A module may write to it unannounced. The first step shows whether one does.
            is_cautious = self._earlier.write_to_inputs or not self._earlier.count
            if (is_cautious or size <= ALWAYS_COPIED_BYTES) and not held.is_weight:
                self._copy(held)
        return held

    def _copy(self, held: External) -> None:
        tensor, size = held.tensor, held.tensor.nbytes
        is_free = size <= ALWAYS_COPIED_BYTES
        has_room = is_free or size <= self.copy_room
        if held.copy is not None or not (has_room and tensors.has_memory(tensor)):
            return
        if is_free:
            self._own_bytes += size
        else:
            self.copy_room -= size
        if tensor.is_cpu:
            held.copy = private.quiet_clone(tensor)
            return
        if self._has_written:
            self._earlier.overwritten.append(weakref.ref(tensor))
            held.copy = self._early_copies.pop(tensors.identity(tensor), None)
        if held.copy is None:
            held.copy = tensor
            self._uncopied.append(held)

    def _make_copies(self) -> None:
        """Those on a device, together, since a model may have hundreds of small buffers."""
        if not self._uncopied:
            return
        uncopied, self._uncopied = self._uncopied, []
        with private.Quiet():
            copies = tensors.copies([each.copy for each in uncopied])
        for held, copy in zip(uncopied, copies, strict=True):
            held.copy = copy

    def held_under(self, tensor: Any) -> list[External]:
        """The tensors from outside that share its memory."""
        is_known = private.has_storage(tensor) and not tensors.wraps_others(type(tensor))
        return self._by_storage.get(private.storage_key(tensor), []) if is_known else []

    def before_write(self, targets: list[Any]) -> list[External]:
        """Returns the tensors from outside that are about to change."""
        written = [held for tensor in targets for held in self.held_under(tensor)]
        for held in written:
            if not held.is_written:
                self._copy_early(held)
                self._copy(held)
                self._make_copies()
                held.is_written, held.is_stale = True, held.copy is None
            if held.is_weight and held.copy is not None:
                self.values_before.setdefault(id(held.tensor), held.copy)
        return written

    def _copy_early(self, first_written: External) -> None:
        """A loop over the weights copies what it did in the last step, so one launch will do."""
        if not (self._has_written or first_written.tensor.is_cpu):
            self._has_written = True
            expected, self._earlier.overwritten = self._earlier.overwritten, []
            alive = (x for each in expected if (x := each()) is not None and tensors.has_memory(x))
            found = {key: each for each in alive if (key := tensors.identity(each))}
            with private.Quiet():
                copies = tensors.copies([*found.values()])
            self._early_copies = dict(zip(found, copies, strict=True))

    def note_following_weights(self, targets: list[Any], is_partial: bool) -> None:
        """They are written from the weights. A single number or a row is only a statistic."""
        for tensor in targets:
            for held in self.held_under(tensor):
                held.follows_weights |= held.is_weight or (tensor.ndim > 0 and not is_partial)

    def keep_values(self, weights: Iterable[Any]) -> None:
        """On the host, if the update that comes next might need their room on the device."""
        new = [x for x in weights if id(x) not in self.values_before and tensors.can_be_copied(x)]
        has_room = _ROOM_FOR_AN_UPDATE * sum(x.nbytes for x in new) < tensors.free_on_device()
        with private.Quiet():
            copies = [x.detach().to(x.device if has_room else "cpu", copy=True) for x in new]
        self.values_before.update(zip(map(id, new), copies, strict=True))
