"""How the loss and the gradient norm moved in the runs before a fault."""

from typing import NamedTuple

from graphdbg.model.history import GRADIENT_NORM, History, Point
from graphdbg.model.run import Run

_RECENT_RUNS = 24
_MOST_TRENDS = 2
_DIVERGENCE = 10.0


class Trend(NamedTuple):
    tag: str
    points: list[Point]

    @property
    def has_diverged(self) -> bool:
        sizes = [abs(each.value) for each in self.points]
        return max(sizes[-2:]) > _DIVERGENCE * min(sizes) > 0


def trends_before(run: Run, history: History) -> list[Trend]:
    """The recent history of a few scalars: those that diverged, then the gradient norm."""
    found = []
    for tag, sources in history.tags.items():
        points = sources[""].points if "" in sources else []
        points = [each for each in points if each.step <= run.number and each.is_finite]
        if len(points) > 1 and not points[-1].spread:
            found.append(Trend(tag, points[-_RECENT_RUNS:]))
    found.sort(key=lambda each: (not each.has_diverged, each.tag != GRADIENT_NORM))
    return found[:_MOST_TRENDS]
