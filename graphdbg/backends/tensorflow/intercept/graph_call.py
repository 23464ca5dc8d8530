"""What a session's run and a function's call have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.execution import Execution
from graphdbg.backends.needs import Needs
from graphdbg.backends.rules.disk_copy import DiskCopy
from graphdbg.backends.tensorflow.check.findings import Findings
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.backends.tensorflow.replay.recipe import TensorFlowRecipe
from graphdbg.backends.tensorflow.tensors import is_on_the_host, view_of
from graphdbg.model.values import Array

SayOnce = Callable[[str, str], None]
_ON_A_DEVICE = (
    "The guard holds a copy of large weights on the GPU during each step, in order to replay it. "
    "It can do without one in eager code, and in a tf.function with no XLA and no loop over steps."
)
ENDS_THE_DATA = (StopIteration, tf.errors.OutOfRangeError)
NOT_ABOUT_VALUES = (
    MemoryError,
    TimeoutError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnavailableError,
)


class GraphCall(Execution):
    """The call and its execution in one object, since a small step feels the cost of each."""

    needs: Needs
    findings: Findings
    _say_once: SayOnce
    _disk: DiskCopy | None = None

    def execution(self, needs: Needs) -> "GraphCall":
        self.needs, self.findings = needs, Findings()
        return self

    def _set_aside(self, disk: DiskCopy, values: Iterable[tuple[str, Any]]) -> None:
        """Lets go of large weights: the runtime copies any that is held when it is updated."""
        self._disk, self._on_a_device = disk, {}
        for name, value in (each for each in values if each[1] is not None):
            if is_on_the_host(value):
                disk.put(name, view_of(value))
            else:  # to fetch it would take longer than the step
                self._on_a_device[name] = value
                self._say_once("copy", _ON_A_DEVICE)

    @cached_property
    def _aside(self) -> dict[str, Any]:
        return self._disk.take() | self._on_a_device if self._disk else {}

    @property
    @abstractmethod
    def results(self) -> Mapping[str, Array]: ...

    @abstractmethod
    def feeds(self) -> Mapping[str, Array]: ...

    @abstractmethod
    def variables(self, names: Sequence[str]) -> Mapping[str, Array]:
        """Their present values."""

    @abstractmethod
    def earlier(self) -> Mapping[str, Any]:
        """The values from before the call that were kept of the written variables."""

    @abstractmethod
    def values_of(self, name: str) -> Sequence[Any]:
        """Each execution of a tensor on the checklist, or one number that has the same faults."""

    @abstractmethod
    def gather(self, has_failed: bool) -> KeptValues: ...

    def recipe(self, error: Exception | None) -> TensorFlowRecipe:
        return TensorFlowRecipe(self.needs, error, self.gather)

    def is_routine(self, error: Exception) -> bool:
        """Any other error than an op's comes from bad arguments, before the graph has run."""
        return isinstance(error, ENDS_THE_DATA) or not isinstance(error, tf.errors.OpError)

    def can_replay(self, error: Exception) -> bool:
        return not isinstance(error, NOT_ABOUT_VALUES)
