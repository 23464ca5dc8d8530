"""Where an op was called from: the Python stack, and the modules on it."""

from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from graphdbg.backends.shared.stacks import frame as frame_record
from graphdbg.backends.torch import private
from graphdbg.model.graph import Stack


@lru_cache(4096)
def _line_at(code: CodeType, offset: int) -> int:
    """A frame's own f_lineno searches this table anew each time, which is too slow for each op."""
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


class Site:
    """A line in a frame. Sites share their callers, so that an op costs a step or two."""

    __slots__ = ("caller", "code", "modules", "offset")

    def __init__(
        self, code: CodeType, offset: int, caller: "Site | None", modules: tuple[Any, ...]
    ) -> None:
        self.code, self.offset, self.caller, self.modules = code, offset, caller, modules

    def stack(self) -> Stack:
        frames = []
        site: Site | None = self
        while site:
            frames.append(
                frame_record(
                    site.code.co_filename, _line_at(site.code, site.offset), site.code.co_name
                )
            )
            site = site.caller
        return tuple(reversed(frames))

    def passes_through(self, file: str | None, function: str = "", depth: int = 1000) -> bool:
        site: Site | None = self
        while site and depth:
            if site.code.co_filename == file and function in ("", site.code.co_name):
                return True
            site, depth = site.caller, depth - 1
        return False


class Sites:
    def __init__(self) -> None:
        self._seen: dict[FrameType, tuple[Site | None, tuple[Any, ...]]] = {}
        """A frame's caller and modules, which do not change while it runs."""
        self._last: tuple[FrameType, Site] | None = None

    def at(self, frame: FrameType) -> Site:
        last = self._last
        if last and last[0] is frame and last[1].offset == frame.f_lasti:
            return last[1]  # one call often makes many ops, as `backward` does
        known = self._seen.get(frame)
        site = Site(frame.f_code, frame.f_lasti, *known) if known else self._in_new(frame)
        self._last = (frame, site)
        return site

    def _in_new(self, frame: FrameType) -> Site:
        seen = self._seen
        new = []
        outer: FrameType | None = frame
        while outer is not None and outer not in seen:
            new.append(outer)
            outer = outer.f_back
        site = outer and Site(outer.f_code, outer.f_lasti, *seen[outer])
        for each in reversed(new):
            modules = site.modules if site else ()
            if each.f_code is private.MODULE_CALL:
                modules = (*modules, each.f_locals["self"])
            seen[each] = (site, modules)
            site = Site(each.f_code, each.f_lasti, site, modules)
        assert site is not None
        return site

    def forget(self) -> None:
        """Frames hold their local tensors."""
        self._seen.clear()
        self._last = None
