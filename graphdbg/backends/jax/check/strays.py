"""Tells of a NaN that eager ops have made outside any run.

To log those ops would slow each of them, and most that make a NaN mask it next. So this looks only
at what the program reads into Python, and at what it still holds in the end.
"""

import math
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np

from graphdbg.backends.execution import Trouble
from graphdbg.backends.jax import arrays, private
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.backends.shared.stacks import frame_at, owner_of, users_line
from graphdbg.model.graph import Frame, Owner
from graphdbg.model.values import Array, count_non_finite

_READERS = ("__array__", "__float__", "__format__", "__reduce__", "__repr__", "__str__", "tolist")
_MOST_HELD, _MOST_HELD_ELEMENTS = 16, 1 << 18
_PACKAGE = str(Path(__file__).parents[3])
_ON_THE_WAY = ("private.py", "strays.py", "patches.py")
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
            if _programs_frame(reader) and _has_a_nan(np.asarray(value)) and (line := users_line()):
                say(f"{_at(line)} read")

    def read(array: Any) -> Any:
        value, caller = to_host(array), sys._getframe(1)
        if caller.f_code.co_name in _READERS:
            look_at(value, caller)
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
        undoing.callback(_listening.acquire())
        _untaken.listeners.append(say)
        undoing.callback(_untaken.leave, say)


def note_loose_results(made: Any) -> None:
    """Of a logged call that has turned out to be no step."""
    if _untaken.listeners:
        _untaken.hear(None, (), {}, private.flatten(made)[0])


class _Untaken:
    """The results of loose ops on a CPU that no other op has taken.

    Python 3.11 cannot hear NumPy read one. But if one is freed untaken, that was its only use.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[str], None]] = []
        self._latest: dict[int, tuple[Any, CodeType, int]] = {}
        """Most of these are about to be taken, and so are not looked at yet."""
        self._bad: dict[int, weakref.ref[Any]] = {}

    def hear(self, _: Any, args: Any, kwargs: Any, made: Any) -> None:
        """It runs after each eager op, so it calls as few functions as it can."""
        latest, bad = self._latest, self._bad
        if latest or bad:
            try:
                taken = private.flatten((args, kwargs))[0]
            except Exception:  # a static argument need not be a valid pytree
                taken = args
            for identity in {*latest, *bad}.intersection(map(id, taken)):
                latest.pop(identity, None)
                bad.pop(identity, None)
        if not (frame := _programs_frame(sys._getframe(1))):
            # Emptied, it spares the next steps the search of their arguments.
            return self._look_at([k for k, (x, _, _) in list(latest.items()) if _is_done(x)])
        for each in made if type(made) in (list, tuple) else (made,):
            if type(each) is private.Array and each.platform() == "cpu":
                latest[id(each)] = each, frame.f_code, frame.f_lasti
                if math.prod(each.aval.shape) > _MOST_HELD_ELEMENTS:
                    self._look_at([id(each)])
        return self._look_at(list(latest)[:-_MOST_HELD]) if len(latest) > _MOST_HELD else None

    def _look_at(self, identities: list[int]) -> None:
        for identity in identities:
            with Trouble():
                array, code, offset = self._latest.pop(identity)
                if array.dtype.kind in "fc" and _has_a_nan(np.asarray(array)):
                    tell = partial(self._tell, frame_at(code, offset))
                    self._bad[identity] = weakref.ref(array, tell)

    def _tell(self, line: Frame, freed: object) -> None:
        for say in self.listeners:
            say(f"{_at(line)} computed")

    def leave(self, listener: Callable[[str], None]) -> None:
        self._look_at(list(self._latest))
        self._bad.clear()
        self.listeners.remove(listener)


_untaken = _Untaken()
_listening = Installation(lambda undoing: private.after_each_call(undoing, _untaken.hear))


def _is_done(array: Any) -> bool:
    return bool(array.is_deleted() or array.is_ready())


def _programs_frame(frame: FrameType | None) -> FrameType | None:
    """None for what comes by way of graphdbg, as the ops and reads of runs and checks do."""
    while frame and (is_the_programs := _is_the_programs(frame.f_code.co_filename)) is None:
        frame = frame.f_back
    return frame if frame and is_the_programs else None


@cache
def _is_the_programs(file: str) -> bool | None:
    """None if the caller must tell."""
    if owner_of(file) is not Owner.FRAMEWORK:
        return True
    return False if file.startswith(_PACKAGE) and not file.endswith(_ON_THE_WAY) else None


def _at(line: Frame) -> str:
    return f"At {Path(line.file).name}:{line.line} the program"


def _has_a_nan(value: Array) -> bool:
    """Most are healthy, which a sum of squares tells soonest."""
    if value.dtype.char in "fd":
        return math.isnan(np.vdot(value, value))
    counts = count_non_finite(value)
    return bool(counts and counts.nan)
