"""Carries the watching into the processes that `multiprocessing` starts."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from multiprocessing.process import BaseProcess

from graphdbg.backends.registry import is_helper_process
from graphdbg.backends.shared.patches import patch
from graphdbg.model.errors import describe
from graphdbg.session.base import BaseObserver
from graphdbg.session.process import exits

_POOLS = ("multiprocessing.pool", "concurrent.futures", "joblib", "loky")


def watch_children(
    undoing: ExitStack, observer: BaseObserver, on_start: Callable[[], None]
) -> None:
    start, is_undone = BaseProcess.start, False

    @wraps(start)
    def start_watched(process: BaseProcess) -> None:
        run = None if is_undone else _watched_run(process, observer)
        if run is None:
            return start(process)
        on_start()
        # The child gets the process object, by fork or by pickle, and calls its `run`.
        vars(process)["run"] = run
        try:
            return start(process)
        finally:
            run.restore()

    def undo() -> None:
        nonlocal is_undone
        is_undone = True  # another patch may have built on this one, which then stays in place

    undoing.callback(undo)
    patch(undoing, BaseProcess, "start", start_watched)


def _watched_run(process: BaseProcess, observer: BaseObserver) -> "_WatchedRun | None":
    target = getattr(process, "_target", None)  # private to `multiprocessing`
    module = str(getattr(target, "__module__", type(process).__module__))
    make_observer = observer.for_a_child()
    if make_observer is None or is_helper_process(module):
        return None
    try:
        pickled = pickle.dumps((type(observer), make_observer))
    except Exception as error:
        observer.say_once("children", f"Child processes go unwatched ({describe(error)}).")
        return None
    return _WatchedRun(process, pickled, is_pooled=module.startswith(_POOLS))


class _WatchedRun:
    """Takes the place of a process's `run`."""

    def __init__(self, process: BaseProcess, pickled: bytes, is_pooled: bool) -> None:
        self._process, self._pickled, self._is_pooled = process, pickled, is_pooled
        self._earlier_run = vars(process).get("run")

    def restore(self) -> None:
        del vars(self._process)["run"]
        if self._earlier_run is not None:
            vars(self._process)["run"] = self._earlier_run

    def __call__(self) -> None:
        from graphdbg.session.process.attachment import attachment_in_child

        self.restore()
        kind, make_observer = pickle.loads(self._pickled)
        with attachment_in_child(kind, make_observer, self._is_pooled):
            self._process.run()
        if exits.has_failed():  # a forked child runs no exit handlers
            raise SystemExit(1)
