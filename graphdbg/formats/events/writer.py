"""Writes summaries and event files."""

import itertools
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from graphdbg.formats import protos
from graphdbg.formats.events.graphs import encode_graph
from graphdbg.formats.events.records import framed
from graphdbg.formats.events.summaries import add_float64_value, add_value, needs_float64
from graphdbg.model.graph import Node
from graphdbg.model.history import BINS, Point, Spread, point_of
from graphdbg.model.run import TensorRecord
from graphdbg.model.values import Array

_serial_numbers = itertools.count()


def encode_points(points: Mapping[str, Point], widen: bool = False) -> bytes:
    """A `Summary` with one value for each tag.

    They are float32, as TensorFlow 1's are. With `widen`, those that need it are float64.
    """
    summary = protos.message_class("Summary")()
    for tag, point in points.items():
        add = add_float64_value if widen and needs_float64(point) else add_value
        add(summary, tag, point)
    return bytes(summary.SerializeToString())


def scalar_summary(tag: str, value: float) -> bytes:
    return encode_points({tag: Point(0, value)})


def histogram_summary(tag: str, array: Array) -> bytes:
    point = point_of(0, array) or Point(0, 0.0, Spread(0, 0, 0, (0,) * BINS))
    spread = point.spread or Spread(0, point.value, point.value, (1,))
    return encode_points({tag: point._replace(spread=spread)})


class EventWriter:
    """A new event file in a folder. Each event reaches it at once, for those who follow it."""

    def __init__(self, folder: str | os.PathLike[str], suffix: str = "") -> None:
        self._event = protos.message_class("Event")
        # TensorBoard reads a folder's files in the order of their names.
        seconds, fraction = divmod(time.time_ns(), 10**9)
        unique = f"{fraction:09}.{os.getpid()}.{next(_serial_numbers)}"
        self.path = Path(folder) / f"events.out.tfevents.{seconds}.{unique}.graphdbg{suffix}"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("xb")
        self._add(self._event(file_version="brain.Event:2"))

    def add_summary(self, summary: bytes, step: int, wall_time: float = 0) -> None:
        event = self._event(step=step)
        event.summary.MergeFromString(summary)
        self._add(event, wall_time)

    def add_graph(
        self, nodes: Iterable[Node], outputs: Mapping[str, TensorRecord] = MappingProxyType({})
    ) -> None:
        self._add(self._event(graph_def=encode_graph(nodes, outputs)))

    def _add(self, event: Any, wall_time: float = 0) -> None:
        event.wall_time = wall_time or time.time()
        self._file.write(framed(event.SerializeToString()))
        self._file.flush()

    def close(self) -> None:
        self._file.close()
