"""Where an op was called from: the Python stack, and the modules on it."""

from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch.nn import Module

from graphdbg.backends.shared.callers import DISGUISED
from graphdbg.backends.shared.stacks import NotedStack, frame_at, locals_of, owner_of
from graphdbg.backends.torch import private
from graphdbg.model.graph import Frame, Owner, Stack

_NEAR = 6
"""Frames, which leaves room for a few decorators."""


class CallStack(NotedStack):
    __slots__ = ()

    def stack(self) -> Stack:
        return tuple(each for each in super().stack() if each.function != DISGUISED)

    def site(self) -> "OpSite":
        return OpSite(None, 0, None, (), self.stack())


class OpSite:
    """A line in a frame. OpSites share their callers, so that an op costs little."""

    __slots__ = ("base", "caller", "code", "modules", "offset")

    def __init__(
        self,
        code: CodeType | None,
        offset: int,
        caller: "OpSite | None",
        modules: tuple[Any, ...],
        base: Stack = (),
    ) -> None:
        """With no code, it stands for the whole stack `base`."""
        self.code, self.offset, self.caller, self.modules = code, offset, caller, modules
        self.base = base

    def _outwards(self) -> Iterator[Frame]:
        site: OpSite | None = self
        while site:
            if site.code is None:
                yield from reversed(site.base)
            elif site.code.co_name != DISGUISED:
                yield frame_at(site.code, site.offset)
            site = site.caller

    def stack(self) -> Stack:
        return tuple(self._outwards())[::-1]

    def passes_through(self, file: str | None, depth: int = 1000) -> bool:
        frames = zip(range(depth), self._outwards(), strict=False)
        return any(each.file == file for _, each in frames)

    @property
    def is_in_optimizer(self) -> bool:
        """In its step, but not in the closure that it calls."""
        for _, frame in zip(range(12), self._outwards(), strict=False):
            if "closure" in frame.function:
                return False
            if (frame.file, frame.function) == (private.OPTIMIZER_FILE, "wrapper"):
                return True
        return False


def _checkpointed_module(frame: FrameType, caller: OpSite) -> Any:
    """A checkpoint may be given a module's method, and then runs that again without a call."""
    if (
        frame.f_code.co_varnames[:1] != ("self",)
        or owner_of(frame.f_code.co_filename) is Owner.FRAMEWORK
    ):
        return None
    if not caller.passes_through(private.CHECKPOINT_FILE, _NEAR):
        return None
    owner = locals_of(frame).get("self")
    return owner if issubclass(type(owner), Module) else None


class OpSites:
    def __init__(self) -> None:
        self._seen: dict[FrameType, tuple[OpSite | None, tuple[Any, ...]]] = {}
        """A frame's caller and modules, which do not change while it runs."""
        self._stand_ins: dict[FrameType, OpSite] = {}
        self._last: tuple[FrameType, OpSite] | None = None
        self.latest = OpSite(None, 0, None, ())
        """Of the last op that had a frame on the thread that is being traced."""
        self._in_autograd = self.latest

    def at(self, frame: FrameType) -> OpSite:
        last = self._last
        if last and last[0] is frame and last[1].offset == frame.f_lasti:
            return last[1]  # one call often makes many ops, as `backward` does
        site = self._of(frame) or self._in_new(frame)
        self._last = (frame, site)
        return site

    def in_autograd(self) -> OpSite:
        """Where the traced thread waits for autograd's own."""
        if self._in_autograd.caller is not self.latest:
            self._in_autograd = OpSite(private.BACKWARD.__code__, 0, self.latest, ())
        return self._in_autograd

    def stand_in(self, frame: FrameType, site: OpSite) -> None:
        """Lets a frame of a replay, and all above it, pass for the program's own site."""
        self._stand_ins[frame] = self.latest = site

    def _of(self, frame: FrameType) -> OpSite | None:
        known = self._seen.get(frame)
        return OpSite(frame.f_code, frame.f_lasti, *known) if known else self._stand_ins.get(frame)

    def _in_new(self, frame: FrameType) -> OpSite:
        new, site = [], None
        outer: FrameType | None = frame
        while outer is not None and (site := self._of(outer)) is None:
            new.append(outer)
            outer = outer.f_back
        for each in reversed(new):
            modules = site.modules if site else ()
            if each.f_code is private.MODULE_CALL:
                modules = (*modules, each.f_locals["self"])
            elif site and (owner := _checkpointed_module(each, site)) is not None:
                modules = modules if any(x is owner for x in modules) else (*modules, owner)
            self._seen[each] = (site, modules)
            site = OpSite(each.f_code, each.f_lasti, site, modules)
        assert site is not None
        return site

    def forget(self) -> None:
        """Frames hold their local tensors."""
        self._seen.clear()
        self._last = None

    def drop_stand_in(self, frame: FrameType) -> None:
        del self._stand_ins[frame]
        self.forget()
