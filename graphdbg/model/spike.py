"""A leap of the loss or the gradient norm, as it is kept with its run."""

from typing import NamedTuple


class Leap(NamedTuple):
    """A number of one run, and the range that it had in the runs before."""

    name: str
    value: float
    low: float
    high: float


class Spike(NamedTuple):
    leaps: tuple[Leap, ...]
    """Each goes by its tag in the history. There is none if a condition stopped the run."""
    loss: float | None = None
    """Whether it has leapt or not."""
    gradients: tuple[Leap, ...] = ()
    """The norm of each weight's gradient, where the adapter follows them."""
