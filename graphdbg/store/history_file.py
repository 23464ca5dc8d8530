"""A program's history, kept beside its runs."""

import math
from pathlib import Path
from typing import Any

from graphdbg.formats import careful
from graphdbg.model.history import History, Point, Spread
from graphdbg.store import layout


def history_path(root: Path, session: str) -> Path:
    return layout.content_path(
        root, layout.HISTORY, layout.digest_of(session.encode("utf-8", "replace"))
    )


def encode_history(history: History) -> bytes:
    tags = {
        tag: {
            "count": series.count,
            "points": [
                (step, value if math.isfinite(value) else str(value), spread)
                for step, value, spread in list(series.points)
            ],
        }
        for tag, sources in list(history.tags.items())
        for series in list(sources.values())
    }
    return layout.encode_json(tags)


def read_history(root: Path, session: str | None) -> History:
    """That of one program, or with None that of the last to write. Empty if there is none."""
    history = History()
    with careful.reading(root / layout.HISTORY):
        if session is None:
            paths = sorted((root / layout.HISTORY).glob("*.json"), key=lambda p: p.lstat().st_mtime)
        else:
            paths = [path for path in [history_path(root, session)] if path.exists()]
    for path in paths[-1:]:
        with careful.reading(path):
            for tag, stored in layout.read_json(root, path).items():
                series = history.series(tag)
                for step, value, spread in stored["points"]:
                    series.add(Point(int(step), float(value), spread and _spread(*spread)))
                series.count = int(stored["count"])
    return history


def _spread(std: float, low: float, high: float, counts: Any, non_finite: int) -> Spread:
    numbers = tuple(map(float, (std, low, high)))
    if not all(map(math.isfinite, numbers)) or min(careful.checked(int, counts)) < 0:
        raise ValueError("a histogram is out of range")
    return Spread(numbers[0], numbers[1], numbers[2], tuple(counts), int(non_finite))
