"""Shows each run's scalar results to the spike detector."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Mapping

from graphdbg.analysis.spikes.detection import SpikeDetector, loss_among
from graphdbg.backends.protocol import FollowsGradients, Outcome
from graphdbg.model.history import GRADIENT_NORM
from graphdbg.model.spike import Spike
from graphdbg.model.values import Array, is_inexact
from graphdbg.session.turns import Turn

NOTHING_TO_FOLLOW = (
    "No run has given a loss, so no spike could be seen. Fetch or return the loss as a scalar."
)
_ROUNDING = 0.1


class Spikes:
    def __init__(self) -> None:
        self._detector = SpikeDetector()
        self._means: dict[Hashable, _RunningMeans] = defaultdict(_RunningMeans)
        self._lock = threading.Lock()

    @property
    def is_blind(self) -> bool:
        return not self._detector.has_seen_a_number

    def judge(
        self, turn: Turn, outcome: Outcome, values: Mapping[str, Array], is_final: bool
    ) -> Spike | None:
        """Unless it `is_final`, the run is still in progress, and will be shown again."""
        numbers = _floats(values)
        if not numbers:
            return None
        fetches = tuple(turn.call.fetch_names())
        # A step that gives its new state is known by that, whatever the shape of its batch.
        is_known = len(fetches) > len(values) or GRADIENT_NORM in numbers
        kind = (fetches, None if is_known else outcome.program)
        with self._lock:
            if turn.averaged and GRADIENT_NORM not in numbers:
                numbers = self._means[kind].of_the_batch(turn.averaged, numbers)
            spike = self._detector.judge(kind, numbers, learns=is_final)
        return spike and _with_gradients(spike, outcome)


def without_a_leap(outcome: Outcome, values: Mapping[str, Array]) -> Spike | None:
    """What `why` needs to split the loss of a run at which a condition has stopped."""
    loss = loss_among(_floats(values))
    return None if loss is None else _with_gradients(Spike((), loss), outcome)


def _floats(values: Mapping[str, Array]) -> dict[str, float]:
    return {
        name: float(value.item())
        for name, value in values.items()
        if value.size == 1 and is_inexact(value.dtype) and value.dtype.kind != "c"
    }


def _with_gradients(spike: Spike, outcome: Outcome) -> Spike:
    if isinstance(outcome.check, FollowsGradients):
        return spike._replace(gradients=tuple(outcome.check.gradient_norms()))
    return spike


class _RunningMeans:
    """Keras gives the epoch's mean so far. That hides a spike, and jumps when an epoch begins."""

    def __init__(self) -> None:
        self._count = 0
        self._before: Mapping[str, float] = {}
        self._no_means: set[str] = set()
        """What a model's own `train_step` has turned out to give as it is."""

    def of_the_batch(self, count: int, means: dict[str, float]) -> dict[str, float]:
        before, follows_on = self._before, count == self._count + 1
        self._count, self._before = count, means
        if count == 1:
            return means
        found = {}
        for tag, mean in means.items() if follows_on else ():
            earlier = before.get(tag, mean)
            own = count * mean - (count - 1) * earlier
            if own < -_ROUNDING * mean < 0 < earlier:
                self._no_means.add(tag)
            found[tag] = mean if tag in self._no_means else max(own, 0) if mean > 0 else own
        return found
