"""A program's history, kept beside its runs."""

import math
from pathlib import Path
from typing import Any

from graphdbg.formats import careful
from graphdbg.model.history import MOST_POINTS, History, Point, Series, thinned
from graphdbg.store import layout

_INCOMPLETE = ""
"""The key that says whether some series were left out. No tag is empty."""


def encode_history(history: History, max_bytes: int) -> bytes:
    """To fit, it thins the older points ever more, and at last leaves out series, scalars last."""
    # Copied first, since other threads add to them.
    kept = [(tag, x) for tag, sources in list(history.tags.items()) for x in list(sources.values())]
    kept.sort(key=lambda pair: any(point.spread for point in pair[1].points[:1]))
    is_incomplete, stretches = history.is_full, MOST_POINTS
    while True:
        tags: dict[str, Any] = {tag: _encoded(series, stretches) for tag, series in kept}
        data = layout.sealed(layout.encode_json(tags | {_INCOMPLETE: is_incomplete}))
        if len(data) <= max_bytes or (stretches == 1 and len(kept) < 2):
            return data
        if stretches > 1:
            stretches //= 2
        else:
            kept, is_incomplete = kept[: len(kept) // 2], True


def _encoded(series: Series, stretches: int) -> dict[str, Any]:
    points = list(series.points)
    if len(points) > stretches:
        points = thinned(points[:-stretches], stretches) + points[-stretches:]
    rows = [(step, layout.with_text_for_nan(value), spread) for step, value, spread in points]
    return {"count": series.count, "points": rows}


def read_history(root: Path, session: str | None) -> History:
    """That of one program, or with None that of the last to write. Empty if there is none."""
    history = History()
    with careful.reading(root / layout.HISTORY):
        if session is None:
            paths = sorted((root / layout.HISTORY).glob("*.json"), key=lambda p: p.lstat().st_mtime)
        else:
            paths = list(root.glob(layout.history_name(session)))
    if not paths:
        return history
    with careful.reading(paths[-1]):
        tags = layout.read_json(root, paths[-1])
        is_incomplete = bool(tags.pop(_INCOMPLETE, False))
        for tag, stored in tags.items():
            points = careful.checked(list[Point], stored["points"])
            spreads = [point.spread for point in points if point.spread]
            if not all(math.isfinite(n) and min(x.counts) >= 0 for x in spreads for n in x[:3]):
                raise ValueError("a histogram is out of range")
            series = history.series(tag, has_spread=bool(spreads))
            for point in points:
                series.add(point)
            series.count = int(stored["count"])
        history.is_full |= is_incomplete
    return history
