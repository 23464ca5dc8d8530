"""Tells when a thread, or a task of a thread pool, has done its work.

A step that was found ends when the next begins, and a worker's last one has no next.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from graphdbg.backends.shared.patches import Installation, patch


class _Thread(threading.local):
    settle: Callable[[Exception | None], None] | None = None


_thread = _Thread()


def when_done(settle: Callable[[Exception | None], None]) -> None:
    """Has `settle` called when this thread's work ends, with its error if there is one."""
    _thread.settle = settle


def _settle(error: Exception | None) -> None:
    settle, _thread.settle = _thread.settle, None
    if settle:
        settle(error)


def _settling(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = work(*args, **kwargs)
    except (Exception, SystemExit) as error:
        _settle(error if isinstance(error, Exception) else None)
        raise
    _settle(None)
    return result


def _patch_all(undoing: ExitStack) -> None:
    start = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @wraps(start)
    def start_and_settle(thread: threading.Thread) -> None:
        if thread.ident is None and "run" not in vars(thread):

            def run() -> None:
                del vars(thread)["run"]
                _settling(thread.run)

            vars(thread)["run"] = run  # on the object, since subclasses have their own
        start(thread)

    @wraps(submit)
    def submit_and_settle(pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, partial(_settling, work), *args, **kwargs)

    patch(undoing, threading.Thread, "start", start_and_settle)
    patch(undoing, ThreadPoolExecutor, "submit", submit_and_settle)


install = Installation(_patch_all).acquire
"""Returns the function to call once the patches are no longer needed."""
