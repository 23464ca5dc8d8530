"""What the call log holds.

Each entry is one call that the program made outside any module: a torch function, an outermost
module, a compiled graph, or `backward`. It names the results of earlier entries without holding
them, so the call log keeps no activation alive.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor
from torch.nn.parameter import Parameter

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.integrations import layers
from graphdbg.backends.torch.intercept.call_log.environment import Environment
from graphdbg.backends.torch.intercept.call_log.module_snapshot import ModuleSnapshot
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.model.ordering import reachable

_ENTRY_BYTES = 1500
WEIGHTS, GRADIENTS, UPDATED_WEIGHTS = 1, 2, 4
"""Not a Flag, whose operators take as long as a small op."""


class CallKind(Enum):
    FUNCTION = auto()
    MODULE = auto()
    GRAPH = auto()
    BACKWARD = auto()
    UNREPEATABLE = auto()
    """Such as a collective. Its callee is an operator, with the list of what it really gave."""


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
        return is_a_parameter(tensor) and not layers.are_in_use()


class Produced(weakref.ref[Any]):
    """One result of an entry. It is itself the weak reference, which saves each op an object."""

    __slots__ = ("entry", "feed", "index", "requires_grad")
    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__
    tensor = weakref.ref.__call__
    entry: "Entry"
    index: int
    requires_grad: bool
    feed: str
    """Its name, if it is then given to a step as a part of its batch."""


@dataclass(eq=False, slots=True)
class Entry:
    callee: Any
    number: int
    stack: CallStack
    environment: Environment
    sources: list[Produced]
    kwargs: dict[str, Any]
    args: Sequence[Any] = ()
    """With a Produced or an External in place of each tensor."""
    lineage: int = 0
    """What it comes from, as a sum of the flags above."""
    kind: CallKind = CallKind.FUNCTION
    size: int = _ENTRY_BYTES
    """Roughly, in bytes, without the tensors that it holds."""
    held: Sequence[External] = ()
    losses: Sequence[Produced | External | None] = ()
    """Of a backward pass, as they were before any scaling."""
    snapshot: ModuleSnapshot | None = None
    has_raised: bool = False
    takes_a_leaf: bool = False
    """One that a logged call has made, and that requires a gradient."""
    awaits_backward: bool = False

    @property
    def from_weights(self) -> bool:
        return bool(self.lineage & WEIGHTS)

    @property
    def from_gradients(self) -> bool:
        return bool(self.lineage & GRADIENTS)

    @property
    def from_updated_weights(self) -> bool:
        """By inline calls alone, and from weights that are being trained."""
        return bool(self.lineage & UPDATED_WEIGHTS)


def is_a_parameter(tensor: Any) -> bool:
    """`isinstance` alone would run Python code of PyTorch's for each plain tensor."""
    return type(tensor) is not Tensor and isinstance(tensor, Parameter)


def is_compiled(entry: Entry) -> bool:
    return entry.snapshot.is_compiled if entry.snapshot else entry.kind is CallKind.GRAPH


def results_of(entry: Entry, result: Any) -> list[Any]:
    """With the losses that layers have kept aside."""
    variables = entry.snapshot and entry.snapshot.variables
    return tensors_in([result, variables.losses()] if variables else result, is_a_result=True)


def with_ancestors(entries: Iterable[Entry]) -> list[Entry]:
    found = reachable(entries, lambda entry: [made.entry for made in entry.sources])
    return sorted(found, key=lambda entry: entry.number)


def reached_by_gradients(entries: Iterable[Entry]) -> set[Entry]:
    reached = set(pending := list(entries))
    for entry in pending:  # without `reachable`, which would make two calls for each small op
        for made in entry.sources:
            if made.requires_grad and made.entry not in reached:
                reached.add(made.entry)
                pending.append(made.entry)
    return reached


def orphaned_bytes(held: Iterable[External]) -> list[int]:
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
