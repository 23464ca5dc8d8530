"""What the earlier steps of one target have shown."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet, WeakValueDictionary, ref

from torch.utils.weak import WeakIdKeyDictionary

from graphdbg.backends.rules.hidden_nans import Hidden
from graphdbg.backends.torch.check.grad_norms import RecentNorms

_MOST_UNREAD = 16
_RUNS_IN_A_STEP = 4
"""At most, as with a teacher or a GAN."""
_model_numbers = WeakIdKeyDictionary()
_next_model_number = itertools.count()


def model_number(weight: Any) -> int | None:
    """The same for as long as the weight lives, and unlike its id never given to another."""
    return None if weight is None else _model_numbers.setdefault(weight, next(_next_model_number))


@dataclass
class EarlierSteps:
    count: int = 0
    need_tracing: bool = False
    """A replay could not repeat them."""
    write_to_inputs: bool = False
    """A module wrote to a large argument or buffer, of which there was no copy."""
    test_gradients: bool = False
    """The program tests or cleans its gradients before an update."""
    bad_buffers: dict[int, int] = field(default_factory=dict)
    """By id, the versions of those that were not finite before, such as masks."""
    unread: list[Any] = field(default_factory=list)
    """The checks that have been launched on a device, and are read with its next wait."""
    overwritten: list[ref[Any]] = field(default_factory=list)
    """The tensors on a device that the last update by hand needed copies of."""
    state_dict_calls: dict[object, int] = field(default_factory=dict)
    """By the code that made it, the step of the latest call of `state_dict`."""
    infinite_weights: dict[int, int] = field(default_factory=dict)
    """By id, how many infinities an optimizer's tensor had before its first step."""
    norms: RecentNorms = field(default_factory=RecentNorms)
    deciding: WeakSet[object] = field(default_factory=WeakSet)
    """The modules whose results have held no float."""
    overwrite_decided: bool = False
    """A module wrote to what it had made a decision of."""
    harmless: dict[Any, Hidden] = field(default_factory=dict)
    """By line, what a decision hides in every step, as in T5's buckets for positions."""
    compiled: WeakSet[object] = field(default_factory=WeakSet)
    """The compiled modules that have been called."""
    streams: set[Any] = field(default_factory=set)
    """Those that calls have run on since the last wait."""
    looked_into: dict[object, set[Any]] = field(default_factory=dict)
    """For training mode and for the other, the classes and functions that have been searched."""
    heard_kinds: set[type] = field(default_factory=set)
    """The classes of modules whose decisions only a function mode can hear."""
    tested: WeakSet[object] = field(default_factory=WeakSet)
    """The modules whose evaluations the program itself tests for NaNs."""
    trained: WeakSet[object] = field(default_factory=WeakSet)
    """The modules whose results have gone into a backward pass."""
    with_weights: WeakSet[object] = field(default_factory=WeakSet)
    optimizers: WeakSet[object] = field(default_factory=WeakSet)
    updated_weights: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    """By id, since tensors compare by value."""

    @property
    def can_leave_unread(self) -> bool:
        return len(self.unread) < _MOST_UNREAD

    def is_a_habit(self, state_dict_caller: object) -> bool:
        """A moving average may ask for the state dict in each step, and a checkpoint seldom."""
        calls = self.state_dict_calls
        last, calls[state_dict_caller] = calls.get(state_dict_caller), self.count
        return last is not None and self.count - last <= _RUNS_IN_A_STEP

    def note_updated(self, weights: Iterable[Any]) -> None:
        self.updated_weights.update((id(each), each) for each in weights)

    def have_updated(self, tensor: Any) -> bool:
        return id(tensor) in self.updated_weights
