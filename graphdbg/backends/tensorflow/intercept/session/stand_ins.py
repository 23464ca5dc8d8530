"""Stand-ins for TensorFlow's Session and MonitoredSession."""

import threading
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from graphdbg.backends.execution import Trouble, observe
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.observers import StackedObservers
from graphdbg.backends.shared.stand_in import SessionStandIn, StandIn, observe_instances
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.intercept.session.call import SessionCall
from graphdbg.backends.tensorflow.intercept.session.runner import FlatCall, Runner

_UNCHECKED = "{} is not checked, since some of its tensors are known only to the runtime."


def stand_in_for(target: object, observer: Observer) -> StandIn:
    kind = TensorFlowSession if private.is_session(target) else MonitoredSession
    return kind(target, observer)


def observe_sessions(observer: Observer) -> Callable[[], None]:
    methods = ["run", "partial_run", "make_callable", "_make_callable_from_options", "close"]
    return observe_instances(private.BaseSession, lambda each: _OneOfMany(each, observer), methods)


class TensorFlowSession(SessionStandIn):
    def __init__(self, target: Any, observer: Observer) -> None:
        super().__init__(target, observer)
        vars(self)["_graphdbg_runner"] = Runner(target)

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        session = self._graphdbg_target
        plain = options is None or not options.ByteSize()

        def flat_run(targets: list[Any], tensors: list[Any], feeds: dict[Any, Any]) -> Any:
            def run_bare() -> list[Any]:
                if plain:
                    return private.run_flat(session, targets, tensors, feeds)
                given = {reference.deref(): value for reference, value in feeds.items()}
                both = (tensors, targets)
                return list(private.run_public(session, both, given, options, run_metadata)[0])

            values = list(feeds.values())
            fed = [reference.deref() for reference in feeds]
            if any(map(_is_handle, values)):
                what = "A run that is fed a TensorHandle"
                self._graphdbg_observer.say_once("handle", _UNCHECKED.format(what))
                return private.run_flat(session, targets, tensors, feeds)
            flat = FlatCall(targets, tensors, fed, values, None if plain else options, run_metadata)
            shown = (*(private.caller_fetches(fetches) or (fetches,)), feed_dict)
            return self._graphdbg_observe(flat, shown, run_bare)

        if run_metadata is not None:
            run_metadata.Clear()
        return private.run_through(session, fetches, feed_dict, flat_run)

    def _make_callable_from_options(self, callable_options: Any) -> Callable[..., Any]:
        """Keras makes its training step with this."""
        session = self._graphdbg_target
        bare = session.__class__._make_callable_from_options(session, callable_options)
        if callable_options.feed_devices or callable_options.fetch_devices:
            return bare  # type: ignore[no-any-return]
        graph = session.graph
        targets = [graph.as_graph_element(name) for name in callable_options.target]
        fetches = [_tensor_named(graph, name) for name in callable_options.fetch]
        fed = [_tensor_named(graph, name) for name in callable_options.feed]
        connections = tuple(
            (_tensor_named(graph, each.to_tensor).name, _tensor_named(graph, each.from_tensor).name)
            for each in callable_options.tensor_connection
        )
        targets = [getattr(each, "op", each) for each in targets]
        options = callable_options.run_options if callable_options.run_options.ByteSize() else None

        def call(*values: Any, run_metadata: Any = None) -> Any:
            def run_bare() -> Any:
                return bare(*values, run_metadata=run_metadata)

            if len(values) != len(fed):
                return run_bare()
            flat = FlatCall(targets, fetches, fed, values, options, run_metadata, connections)
            shown = ([*fetches, *targets], dict(zip(callable_options.feed, values, strict=True)))
            return self._graphdbg_observe(flat, shown, run_bare)

        return call

    def _graphdbg_observe(self, flat: FlatCall, shown: Any, run_bare: Callable[[], Any]) -> Any:
        observer, runner = self._graphdbg_observer, self._graphdbg_runner
        call = SessionCall(runner, flat, shown, run_bare, observer.say_once)
        if earlier := runner.waiting.pop(threading.get_ident(), None):
            is_spoilt = True  # if this look fails, the reading makes its own
            with Trouble():
                is_spoilt = earlier.is_spoilt_before(call)
            if is_spoilt:
                observer.settle()
        return observe(observer, call)

    def partial_run(self, *arguments: Any, **keywords: Any) -> Any:
        session = self._graphdbg_target
        self._graphdbg_observer.say_once("partial_run", _UNCHECKED.format("A partial_run"))
        return session.__class__.partial_run(session, *arguments, **keywords)

    def _graphdbg_owns_target(self) -> bool:
        entered = private.is_entered(self._graphdbg_target)
        return super()._graphdbg_owns_target() and not entered


class _OneOfMany(TensorFlowSession):
    """A session that is watched with all the others, so that the watching outlasts it."""

    def close(self) -> None:
        session = self._graphdbg_target
        try:
            if self._graphdbg_runner.waiting:  # this is the last chance to read its variables
                self._graphdbg_observer.settle()
        finally:
            session.__class__.close(session)


def _is_handle(value: Any) -> bool:
    """A fed TensorHandle, whose value the runtime alone knows."""
    return isinstance(value, np.ndarray) and value.dtype.names == ("resource",)


def _tensor_named(graph: Any, name: str) -> Any:
    return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")


def attach_to_steps(
    raw_session: Any, observer: Observer, active: Callable[[], bool] = lambda: True
) -> None:
    """Observes the runs that a monitored session makes for its caller, but not its hooks' own."""
    if (attached := getattr(raw_session, "_graphdbg_attached", None)) is not None:
        attached.append((observer, active))
        return
    attached = raw_session._graphdbg_attached = [(observer, active)]
    otherwise = raw_session.run
    stand_in = cache(
        lambda observers: TensorFlowSession(raw_session, reduce(StackedObservers, observers))
    )

    def run(fetches: Any, *arguments: Any, **keywords: Any) -> Any:
        observers = tuple(each for each, is_active in attached if is_active())
        if observers and private.caller_fetches(fetches):
            return stand_in(observers).run(fetches, *arguments, **keywords)
        return otherwise(fetches, *arguments, **keywords)

    raw_session.run = run


class MonitoredSession(SessionStandIn):
    def __init__(self, target: Any, observer: Observer) -> None:
        super().__init__(target, observer)
        vars(self).update(_graphdbg_raw=None, _graphdbg_thread=threading.local())

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        return self._graphdbg_observed(self._graphdbg_target.run, *arguments, **keywords)

    def run_step_fn(self, step_fn: Any) -> Any:
        return self._graphdbg_observed(self._graphdbg_target.run_step_fn, step_fn)

    def _graphdbg_observed(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        thread = self._graphdbg_thread
        raw = private.raw_session(self._graphdbg_target)
        if raw is not None and raw is not self._graphdbg_raw:  # it is new after a recovery
            attach_to_steps(raw, self._graphdbg_observer, lambda: getattr(thread, "active", False))
            vars(self)["_graphdbg_raw"] = raw
        thread.active = True
        try:
            return method(*arguments, **keywords)
        finally:
            thread.active = False

    def as_default(self) -> Any:
        return private.default_session(self)

    def _graphdbg_owns_target(self) -> bool:
        return True  # only the end of its own block runs the hooks' `end`
