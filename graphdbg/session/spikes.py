"""Shows each run's scalar results to the spike detector."""

import threading
from collections.abc import Mapping

from graphdbg.analysis.spikes.detection import SpikeDetector
from graphdbg.backends.protocol import FollowsGradients, Outcome
from graphdbg.model.history import GRADIENT_NORM
from graphdbg.model.spike import Spike
from graphdbg.model.values import Array, is_inexact
from graphdbg.session.turns import Turn

NOTHING_TO_FOLLOW = (
    "No run has given a loss, so no spike could be seen. Fetch or return the loss as a scalar."
)


class Spikes:
    def __init__(self) -> None:
        self._detector = SpikeDetector()
        self._lock = threading.Lock()

    @property
    def is_blind(self) -> bool:
        return not self._detector.has_seen_a_number

    def judge(
        self, turn: Turn, outcome: Outcome, values: Mapping[str, Array], is_final: bool
    ) -> Spike | None:
        """Unless it `is_final`, the run is still in progress, and will be shown again."""
        numbers = {
            name: float(value.item())
            for name, value in values.items()
            if value.size == 1 and is_inexact(value.dtype) and value.dtype.kind != "c"
        }
        if not numbers:
            return None
        fetches = tuple(turn.call.fetch_names())
        # A step that gives its new state is known by that, whatever the shape of its batch.
        is_known = len(fetches) > len(values) or GRADIENT_NORM in numbers
        with self._lock:
            kind = (fetches, None if is_known else outcome.program)
            spike = self._detector.judge(kind, numbers, learns=is_final)
        if spike and isinstance(outcome.check, FollowsGradients):
            return spike._replace(gradients=tuple(outcome.check.gradient_norms()))
        return spike
