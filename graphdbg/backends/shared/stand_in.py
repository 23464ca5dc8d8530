"""The common part of the objects that stand in for a session."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self
from weakref import WeakSet

from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.patches import census


class Proxy:
    """Passes every attribute on to its target, and passes for it in `isinstance`.

    It is no subclass of the target's type, so dropping it never runs the target's finalizer.
    wrapt's `ObjectProxy` has `__iter__`, `__len__` and `__enter__` whatever it wraps, so a session
    would pass for a collection. Its leaner proxy needs wrapt 2, which TensorFlow 2.15 excludes.
    """

    _graphdbg_target: Any

    def __init__(self, target: Any) -> None:
        vars(self)["_graphdbg_target"] = target

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._graphdbg_target.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_graphdbg_"):
            raise AttributeError(name)
        return getattr(self._graphdbg_target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._graphdbg_target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._graphdbg_target, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self._graphdbg_target)})

    def __repr__(self) -> str:
        return f"<graphdbg stand-in for {self._graphdbg_target!r}>"


class Observed:
    """What every stand-in offers, besides all that its target does."""

    _graphdbg_target: Any
    _graphdbg_observer: Observer

    def add_tensor_filter(self, filter_name: str, tensor_filter: Any) -> None:
        """Offers `tensor_filter(datum, tensor) -> bool` to `run -f` and `lt -f`."""
        self._graphdbg_observer.add_tensor_filter(filter_name, tensor_filter)

    def increment_run_call_count(self) -> None:
        self._graphdbg_observer.run_count += 1

    @property
    def run_call_count(self) -> int:
        return self._graphdbg_observer.run_count


class StandIn(Proxy, Observed):
    """A proxy whose runs are shown to an observer."""

    def __init__(self, target: Any, observer: Observer) -> None:
        vars(self).update(_graphdbg_target=target, _graphdbg_observer=observer)


class SessionStandIn(StandIn):
    """A stand-in for a session that is a context manager and can be closed."""

    @property
    def session(self) -> Any:
        """The bare session."""
        return self._graphdbg_target

    def close(self) -> None:
        try:
            self._graphdbg_observer.close()
        finally:
            self._graphdbg_target.close()

    def as_default(self) -> Any:
        return self.__class__.as_default(self)  # type: ignore[attr-defined]

    def make_callable(
        self, fetches: Any, feed_list: Any = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        session = self._graphdbg_target
        session.__class__.make_callable(session, fetches, feed_list)  # raises for bad arguments
        keys = list(feed_list or ())

        def call(*values: Any, **options: Any) -> Any:
            return self.run(fetches, dict(zip(keys, values, strict=False)), **options)

        return call

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._graphdbg_owns_target():
                stack.enter_context(self._graphdbg_target)
            else:
                stack.enter_context(self._graphdbg_target.graph.as_default())
            stack.enter_context(self.as_default())
            vars(self).setdefault("_graphdbg_blocks", []).append(stack.pop_all())
        return self

    def __exit__(self, *exception: Any) -> Any:
        try:
            if exception[0] is None:
                self._graphdbg_observer.close()
        finally:
            handled = self._graphdbg_blocks.pop().__exit__(*exception)
        return handled

    def _graphdbg_owns_target(self) -> bool:
        """Whether the end of a `with` block closes the session."""
        return not vars(self).get("_graphdbg_borrowed")


def leave_open(stand_in: StandIn) -> None:
    """Makes the end of a `with` block leave the session open, as tfdbg's wrappers do."""
    vars(stand_in)["_graphdbg_borrowed"] = True


def observer_of(target: object) -> Observer | None:
    """None unless the target is a stand-in."""
    return target._graphdbg_observer if isinstance(target, Observed) else None


def target_of(stand_in: Any) -> Any:
    return stand_in._graphdbg_target


def observe_instances(
    session_class: type, stand_in_for: Callable[[Any], StandIn], methods: Sequence[str]
) -> Callable[[], None]:
    """Routes these methods of each instance through a stand-in, and returns the undoing.

    The instance keeps its type.
    """
    observed: WeakSet[Any] = WeakSet()

    def observe(session: Any) -> None:
        if vars(session).keys().isdisjoint(methods):
            with suppress(AttributeError):  # one whose making failed
                stand_in = stand_in_for(session)
                vars(session).update({name: getattr(stand_in, name) for name in methods})
                observed.add(session)

    def undo() -> None:
        stop_following()
        for session in observed:
            for name in methods:
                vars(session).pop(name, None)

    stop_following = census(session_class, session_class, "__init__").follow(observe)
    return undo
