"""Tells of a NaN that eager ops have made outside any run.

To log those ops would slow each of them, and most that make a NaN mask it next. So this looks only
at what the program reads into Python, and at what it still holds in the end.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import jax
import numpy as np

from graphdbg.backends.execution import Trouble
from graphdbg.backends.jax import arrays, private
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.callers import is_our_own
from graphdbg.backends.shared.patches import patch
from graphdbg.backends.shared.stacks import frame_at, owner_of, users_line
from graphdbg.model.graph import Frame, Owner
from graphdbg.model.values import Array, count_non_finite

_READERS = ("__array__", "__float__", "__format__", "__reduce__", "__repr__", "__str__", "tolist")
_MOST_HELD, _MOST_HELD_BYTES = 16, 1 << 21
_STRAY = (
    "{} a NaN that no checked call made. It comes from the data, or from eager ops outside any "
    "jitted function or derivative. To find its line, put those ops in a function, and pass that "
    "through graphdbg.guard()."
)


def look_for_strays(
    undoing: ExitStack, observer: Observer, has_met_a_fault: Callable[[], bool]
) -> None:
    """Once a run has made or taken a NaN, any NaN may be a copy of that one."""
    older = weakref.WeakValueDictionary({id(each): each for each in private.live_arrays()})
    to_host, export = getattr(*private.TO_HOST).fget, getattr(private.Array, "__buffer__", None)

    def say(what: str) -> None:
        if not has_met_a_fault():
            observer.say_once("stray", _STRAY.format(what))

    def look_at(value: Any, reader: FrameType) -> None:
        with Trouble():
            if not is_our_own(reader) and _has_a_nan(np.asarray(value)) and (line := users_line()):
                say(f"{_at(line)} read")

    def read(array: Any) -> Any:
        value, caller = to_host(array), sys._getframe(1)
        if caller.f_code.co_name in _READERS and caller.f_back:
            look_at(value, caller.f_back)
        return value

    def __buffer__(array: Any, flags: int) -> Any:
        """On a CPU, NumPy reads an array through this."""
        assert export is not None
        look_at(view := export(array, flags), sys._getframe(1))
        return view

    def look_at_the_rest() -> None:
        with Trouble():
            for each in filter(arrays.holds_floats, private.live_arrays()):
                if id(each) not in older and _has_a_nan(arrays.own_part(each)):
                    return say(f"In the end, an array of shape {each.shape} holds")
        return None

    patch(undoing, *private.TO_HOST, property(read))
    undoing.callback(look_at_the_rest)
    if export:
        patch(undoing, private.Array, "__buffer__", __buffer__)
    else:
        untaken = _Untaken(say)
        undoing.callback(untaken.close)
        private.after_each_call(undoing, untaken.hear)


class _Untaken:
    """The results of loose ops on a CPU that no other op has taken.

    Python 3.11 cannot hear NumPy read one. But if one is freed untaken, that was its only use.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._latest: dict[int, tuple[Any, CodeType, int]] = {}
        """Most of these are about to be taken, and so are not looked at yet."""
        self._bad: dict[int, weakref.ref[Any]] = {}

    def hear(self, given: Any, made: Any) -> None:
        with Trouble():
            if self._latest or self._bad:
                for each in map(id, jax.tree_util.tree_leaves(given)):
                    self._latest.pop(each, None)
                    self._bad.pop(each, None)
            if (frame := _programs_frame(sys._getframe(2))) is None:
                return
            for each in made if isinstance(made, list | tuple) else [made]:
                if type(each) is private.Array and each.platform() == "cpu":
                    self._latest[id(each)] = each, frame.f_code, frame.f_lasti
                    if each.on_device_size_in_bytes() > _MOST_HELD_BYTES:
                        self._look_at(id(each))
            while len(self._latest) > _MOST_HELD:
                self._look_at(next(iter(self._latest)))

    def _look_at(self, identity: int) -> None:
        array, code, offset = self._latest.pop(identity)
        if array.is_deleted() or not arrays.holds_floats(array):
            return
        if _has_a_nan(arrays.own_part(array)):
            what = f"{_at(frame_at(code, offset))} computed"
            self._bad[identity] = weakref.ref(array, lambda _: self._say(what))

    def close(self) -> None:
        with Trouble():
            for each in list(self._latest):
                self._look_at(each)
        self._bad.clear()


def _programs_frame(frame: FrameType) -> FrameType | None:
    """None for an op that comes by way of graphdbg, as those of runs and checks do."""
    while owner_of(frame.f_code.co_filename) is Owner.FRAMEWORK:
        if frame.f_back is None or is_our_own(frame):
            return None
        frame = frame.f_back
    return frame


def _at(line: Frame) -> str:
    return f"At {Path(line.file).name}:{line.line} the program"


def _has_a_nan(value: Array) -> bool:
    counts = count_non_finite(value)
    return bool(counts and counts.nan)
