"""Stand-ins for a PyTorch module or step function, and the loop with no step function."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from types import FrameType, MethodType
from typing import Any

import torch

from graphdbg.backends.protocol import Observer, observe
from graphdbg.backends.shared.stand_in import StandIn
from graphdbg.backends.torch.naming import variables_in_reach
from graphdbg.backends.torch.step import Habits, Step, StepCapture


def stand_in_for(target: object, observer: Observer) -> StandIn:
    return (Module if isinstance(target, torch.nn.Module) else Function)(target, observer)


def _by_name(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(function).bind(*arguments, **keywords).arguments)
    except (TypeError, ValueError):
        return {"input": arguments, **keywords}


class Function(StandIn):
    def __init__(self, target: Any, observer: Observer) -> None:
        super().__init__(target, observer)
        vars(self)["_graphdbg_habits"] = Habits()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        target = self._graphdbg_target
        return self._graphdbg_step(target, target, arguments, keywords)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _graphdbg_step(self, function: Any, signed: Any, arguments: Any, keywords: Any) -> Any:
        target = self._graphdbg_target
        given = _by_name(signed, arguments, keywords)
        step = Step(
            getattr(target, "__name__", type(target).__name__),
            given,
            sys._getframe(2),
            lambda: [("model", target), *given.items(), *variables_in_reach(target)],
            partial(function, *arguments, **keywords),
            self._graphdbg_habits,
        )
        return observe(self._graphdbg_observer, step)


class Module(Function):
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        module = self._graphdbg_target
        return self._graphdbg_step(module, module.forward, arguments, keywords)

    def forward(self, /, *arguments: Any, **keywords: Any) -> Any:
        forward = self._graphdbg_target.forward
        return self._graphdbg_step(forward, forward, arguments, keywords)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if not isinstance(found, MethodType):
            return found

        @wraps(found)
        def chaining(*arguments: Any, **keywords: Any) -> Any:  # so that `.to(device)` keeps us
            result = found(*arguments, **keywords)
            return self if result is self._graphdbg_target else result

        return chaining

    def __getitem__(self, key: Any) -> Any:
        return self._graphdbg_target[key]

    def __iter__(self) -> Any:
        return iter(self._graphdbg_target)

    def __len__(self) -> int:
        return len(self._graphdbg_target)

    def __bool__(self) -> bool:
        return bool(self._graphdbg_target)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the bare module."""
        return self._graphdbg_target.__reduce_ex__(protocol)


def observed_iterations(
    batches: Iterable[Any],
    observer: Observer,
    loop: FrameType,
    report: Callable[[BaseException], None],
) -> Iterator[Any]:
    """Each pass through the body of the caller's loop is one run.

    After `break` or an exception, Python closes this generator and ignores what it raises, so
    that goes to `report`.
    """
    habits = Habits()
    for batch in batches:
        step = Step(
            "step", {"batch": batch}, loop, partial(_variables_of, loop), lambda: None, habits
        )
        mode = observer.begin(step)
        if mode is None:
            yield batch
            continue
        capture = StepCapture(step, mode)
        try:
            with capture.watching():
                yield batch
        except GeneratorExit:
            capture.error = capture.watcher.op_error
            try:
                observer.end(capture.outcome())
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                report(error)
            return
        except BaseException:
            observer.end(None)
            raise
        observer.end(capture.outcome())


def _variables_of(frame: FrameType) -> list[tuple[str, Any]]:
    found = {**frame.f_globals, **frame.f_locals}
    return [*found.items(), *getattr(found.get("self"), "__dict__", {}).items()]
