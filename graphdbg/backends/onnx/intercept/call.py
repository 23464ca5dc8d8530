"""One call on an InferenceSession. The program always gets its own session's results."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np

from graphdbg.backends.execution import Execution
from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.onnx.intercept import binding
from graphdbg.backends.onnx.intercept.session import WatchedSession
from graphdbg.backends.onnx.replay.options import CallOptions
from graphdbg.backends.onnx.replay.recipe import OnnxRecipe
from graphdbg.backends.onnx.values import arrays_in, joined, readable
from graphdbg.backends.outcome import Reading, Role, Suspect, suspects_from
from graphdbg.model.values import Array, faults_in

_NOT_ABOUT_VALUES = ("Failed to allocate memory", "bad_alloc", "out of memory")
_UNREADABLE = "The output {} is not checked, since Python cannot read a {} where it lies."


@cache
def _threads_of(process: int) -> ThreadPoolExecutor:
    """A forked process has lost its parent's."""
    return ThreadPoolExecutor(thread_name_prefix="graphdbg-screen")


class SessionCall(Execution):
    """A model has no state, so the feeds are all that a replay needs."""

    _screening: Future[bool] | None = None
    _all_finite = False
    _suspects: Sequence[Suspect] = ()

    def __init__(
        self,
        watched: WatchedSession,
        run_bare: Callable[[], Any],
        names: Any,
        feeds: Any,
        options: CallOptions,
    ) -> None:
        self.watched, self.run_bare, self.options = watched, run_bare, options
        self.arguments = (names, feeds)
        self.results: dict[str, Any] = {}
        """The program's own, by ONNX name."""

    def execution(self, needs: Needs) -> Execution:
        self.needs = needs
        return self

    def fetch_names(self) -> Sequence[str]:
        names = self.arguments[0]
        is_list = isinstance(names, list | tuple) and names
        return list(map(str, names if is_list else self.watched.output_types))

    def given(self) -> Mapping[str, Any]:
        """The feeds, in the forms that the runtime takes."""
        return dict(self.arguments[1])

    def arrays(self) -> dict[str, Any]:
        """The feeds, with each tensor as an array if one can hold it."""
        feeds = {}
        with suppress(TypeError, ValueError):  # bad feeds are for the runtime to refuse
            for name, value in self.given().items():
                kind = self.watched.input_types.get(name, "")
                found = None if isinstance(value, dict) else readable(value, kind)
                feeds[name] = value if found is None or "map(" in kind else found
        return feeds

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Copies, since the program may fill the same buffers again."""
        feeds = self.arrays().items()
        return {k: copy.deepcopy(x) if isinstance(x, np.ndarray | list) else x for k, x in feeds}

    def feeds(self) -> Mapping[str, Array]:
        with suppress(Exception):  # bad feeds are for the runtime to refuse
            inputs = self.inputs.items()
            return {f"{name}:0": each for name, each in inputs if isinstance(each, np.ndarray)}
        return {}

    def prepare(self) -> None:
        if self.needs.check is Level.ALL:
            # Beside the program's run, whose idle threads spin and would slow a later one.
            screen = self.watched.twin.is_all_finite
            self._screening = _threads_of(os.getpid()).submit(screen, self.arrays(), self.options)

    def run(self) -> Any:
        return self.run_bare()

    def finish(self, result: Any) -> None:
        watched, pairs = self.watched, zip(self.fetch_names(), result, strict=True)
        results = self.results = {k: readable(x, watched.output_types[k]) for k, x in pairs}
        if not self.needs.check:
            return
        for name, kind in watched.output_types.items():
            if results.get(name, ()) is None and kind.startswith("tensor") and "float" in kind:
                watched.say_once("unreadable", _UNREADABLE.format(name, kind))
        arrays = {name: joined(arrays_in(x)) for name, x in results.items() if arrays_in(x)}
        self._suspects = suspects_from(faults_in(arrays), Role.RESULT)
        self._all_finite = bool(self._screening and self._screening.result() and not self._suspects)
        if self._suspects or self._all_finite:
            return
        if lookouts := watched.lookouts(tuple(results)):
            self._suspects = lookouts.suspects(self.arrays(), self.options)

    def read(self, is_last: bool) -> Reading:
        values = {name: x for name, x in self.results.items() if getattr(x, "size", 0) == 1}
        return Reading(
            self._suspects, self._all_finite, values, lacks_watched=bool(self.needs.watch)
        )

    def recipe(self, error: Exception | None) -> OnnxRecipe:
        if error is not None and self._screening:  # it reads the program's buffers until it ends
            self._screening.exception()
        return OnnxRecipe(self, error)

    def can_replay(self, error: Exception) -> bool:
        is_short_of_memory = any(sign in str(error) for sign in _NOT_ABOUT_VALUES)
        return super().can_replay(error) and not is_short_of_memory


class BoundCall(SessionCall):
    """A call of `run_with_iobinding`."""

    def __init__(
        self, watched: WatchedSession, run_bare: Callable[[], Any], bound: Any, run_options: Any
    ) -> None:
        options = CallOptions(run_options, takes_adapters=False)
        super().__init__(watched, run_bare, binding.output_names(bound), None, options)
        self._bound = bound
        self._kept: Mapping[str, Any] | None = None

    def given(self) -> Mapping[str, Any]:
        return self._kept or binding.bound_feeds(self._bound, self.watched.input_types)

    def prepare(self) -> None:
        if binding.overwrites_an_input(self._bound):
            self._kept = self.inputs
        super().prepare()

    def finish(self, result: Any) -> None:
        self._bound.synchronize_outputs()  # the call's options may have left a device at work
        super().finish(self._bound.get_outputs())
