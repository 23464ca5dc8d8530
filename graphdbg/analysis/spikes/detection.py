"""Tells a leap of the loss or the gradient norm from the noise of ordinary training."""

import math
import re
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from itertools import pairwise
from statistics import median

from graphdbg.model.history import GRADIENT_NORM, LOSS
from graphdbg.model.spike import Leap, Spike

FEWEST_RUNS = 10
"""Nothing is judged until so many runs have shown what is usual."""
_WINDOW = 50
_LEAST_LOSS_FACTOR = 2.0
_LEAST_NORM_FACTOR = 5.0
_DEVIATIONS = 3.0
_RANGES = 4.0
_CLIMB_RUNS = 20
_CLIMB_FACTOR = 10.0
_NEGLIGIBLE = 1e-3
_LEAPS_TO_A_NEW_LEVEL = 3
_MOST_BASELINES = 1024
_SHORT_BATCH = 0.5
_LOSS_NAME = re.compile(r"loss(?!.?scale)|cost|nll|entropy|xent", re.IGNORECASE)
_NORM_NAME = re.compile(r"(grad|global|total).*norm|\bg_?norm", re.IGNORECASE)

Rows = Mapping[str, int]
"""The length of each array of a batch."""


def is_a_norm(tag: str) -> bool:
    return bool(_NORM_NAME.search(tag))


def is_a_loss(tag: str) -> bool:
    return bool(_LOSS_NAME.search(tag)) and not is_a_norm(tag)


class _Baseline:
    """The recent values of one number."""

    def __init__(self, is_norm: bool) -> None:
        self._is_norm = is_norm
        self.recent: deque[float] = deque(maxlen=_WINDOW)
        self._leaps: list[float] = []
        self._floor: float | None = None
        """Wobbles this far below where training began are of no interest."""
        self.usual_rows: Rows | None = None

    def is_noise_of_a_short_batch(self, value: float, rows: Rows) -> bool:
        """Whether the batch is short, and its loss would be ordinary in a full one."""
        usual = self.usual_rows or {}
        share = max((rows[name] / usual[name] for name in rows if usual.get(name)), default=1.0)
        return share <= _SHORT_BATCH and self.range_left_by(value * share) is None

    def range_left_by(self, value: float) -> tuple[float, float] | None:
        if len(self.recent) < FEWEST_RUNS or abs(value) < (self._floor or 0):
            return None
        if value <= self.recent[-1]:
            return None
        recent = list(self.recent)
        # The high values from before a fall are dropped, or a spike could hide below them.
        while not self._is_norm and len(recent) > 2 * FEWEST_RUNS and recent[0] > max(recent[1:]):
            del recent[0]
        if value <= max(recent):
            return None
        if _is_beyond(value, recent, _LEAST_NORM_FACTOR if self._is_norm else _LEAST_LOSS_FACTOR):
            return min(recent), max(recent)
        # A loss may also run away in small steps. A norm does so whenever a plateau ends.
        older = [] if self._is_norm else recent[:-_CLIMB_RUNS]
        if len(older) >= FEWEST_RUNS and min(older) > 0 and _is_beyond(value, older, _CLIMB_FACTOR):
            return min(older), max(older)
        return None

    def add(self, value: float, has_leapt: bool) -> None:
        """A leap stays out of the range, where it would hide the next one, unless it lasts."""
        if not has_leapt:
            self._leaps.clear()
            self.recent.append(value)
            if self._floor is None and len(self.recent) >= FEWEST_RUNS:
                self._floor = _NEGLIGIBLE * abs(median(self.recent))
            return
        self._leaps.append(value)
        if len(self._leaps) >= _LEAPS_TO_A_NEW_LEVEL:
            self.recent, self._leaps = deque(self._leaps, _WINDOW), []


def _is_beyond(value: float, recent: list[float], least_factor: float) -> bool:
    low, high = min(recent), max(recent)
    caution = 1 + FEWEST_RUNS / len(recent)  # few runs may not have shown all their noise
    if low < 0:  # ratios mean nothing for a loss that can change its sign
        return value - high > max(_RANGES * caution * (high - low), (least_factor - 1) * abs(high))
    logs = [math.log(each) for each in recent if each > 0]
    if len(logs) < FEWEST_RUNS or value <= least_factor * high:
        return False
    # From one run to the next, so that a falling loss does not pass for a noisy one.
    noise = math.sqrt(sum((b - a) ** 2 for a, b in pairwise(logs)) / (2 * len(logs) - 2))
    return math.log(value / high) > _DEVIATIONS * caution * noise


def _followed(numbers: Mapping[str, float]) -> tuple[list[str], list[str]]:
    """The tags of the losses, and of the unnamed results that may be a loss or a norm."""
    if LOSS in numbers and GRADIENT_NORM in numbers:  # the adapter has seen the backward pass
        return [tag for tag in numbers if re.fullmatch(rf"{LOSS}\d*", tag)], []
    others = [tag for tag in numbers if not is_a_norm(tag)]
    named = sorted(filter(is_a_loss, others), key=lambda tag: tag != LOSS)
    return (named, []) if named else (others[:1], others[1:])


def loss_among(numbers: Mapping[str, float]) -> float | None:
    return next((numbers[tag] for tag in _followed(numbers)[0]), None)


class SpikeDetector:
    """Each `kind` of run, such as a training step or an evaluation, has ranges of its own."""

    def __init__(self) -> None:
        self._baselines: dict[tuple[Hashable, str], _Baseline] = {}
        self._has_seen_updates = False

    @property
    def has_seen_a_number(self) -> bool:
        return bool(self._baselines)

    def judge(
        self,
        kind: Hashable,
        numbers: Mapping[str, float],
        learns: bool,
        rows: Callable[[], Rows] = dict,
    ) -> Spike | None:
        """`numbers` are a run's scalar floats, by tag. Unless it `learns`, it only looks.

        `rows` is seldom asked, since it may have to fetch the batch from a device.
        """
        has_update = GRADIENT_NORM in numbers
        self._has_seen_updates |= has_update
        if self._has_seen_updates and not has_update and LOSS not in numbers:
            return None  # an evaluation
        losses, unnamed = _followed(numbers)
        leaps: dict[float, Leap] = {}  # by value, since one number may have two names
        for tag in (*losses, *filter(is_a_norm, numbers), *unnamed):
            value, baseline = numbers[tag], self._baseline((kind, has_update), tag)
            if not math.isfinite(value):
                # A norm overflows by design under a loss scaler.
                if tag in losses and value != -math.inf:
                    recent = baseline.recent or [math.nan]
                    leaps[math.inf] = Leap(tag, value, min(recent), max(recent))
                continue
            # An unnamed result may be an accuracy or a learning rate, whose leaps are welcome.
            left = None if tag in unnamed and value <= 1 else baseline.range_left_by(value)
            if baseline.usual_rows is None:
                baseline.usual_rows = rows()
            if left and baseline.is_noise_of_a_short_batch(value, rows()):
                continue
            if left:
                leaps.setdefault(value, Leap(tag, value, *left))
            if learns:
                baseline.add(value, has_leapt=left is not None)
        if not leaps:
            return None
        leapt = [each.name for each in leaps.values() if each.name in losses]
        return Spike(tuple(leaps.values()), numbers[leapt[0]] if leapt else loss_among(numbers))

    def _baseline(self, kind: Hashable, tag: str) -> _Baseline:
        baseline = self._baselines.pop((kind, tag), None) or _Baseline(is_a_norm(tag))
        if len(self._baselines) >= _MOST_BASELINES:  # the one that has been idle longest goes
            self._baselines.pop(next(iter(self._baselines)))
        self._baselines[kind, tag] = baseline
        return baseline
