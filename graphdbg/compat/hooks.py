"""tfdbg's hooks for monitored sessions."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphdbg.analysis.filters import TensorFilter
from graphdbg.backends.protocol import Observer
from graphdbg.backends.tensorflow.intercept.session.stand_ins import attach_to_steps
from graphdbg.compat.wrappers import dumping_recorder, local_debugger


class _Hook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def after_create_session(self, session: Any, coord: Any) -> None:
        # A hook can only add to a run. Taking its place also shows errors and other hooks' feeds.
        attach_to_steps(session, self._observer)

    def end(self, session: Any) -> None:
        self._observer.close()


class LocalCLIDebugHook(_Hook):
    """Stops at a prompt around each step."""

    def __init__(
        self,
        ui_type: str | None = None,
        dump_root: str | None = None,
        thread_name_filter: str | None = None,
        config_file_path: str | None = None,
    ) -> None:
        super().__init__(local_debugger(ui_type, dump_root, thread_name_filter, config_file_path))

    def add_tensor_filter(self, filter_name: str, tensor_filter: TensorFilter) -> None:
        self._observer.add_tensor_filter(filter_name, tensor_filter)


class DumpingDebugHook(_Hook):
    """Writes each step to a dump."""

    def __init__(
        self,
        session_root: str,
        watch_fn: Callable[[Any, Any], Any] | None = None,
        thread_name_filter: str | None = None,
        log_usage: bool = True,
    ) -> None:
        super().__init__(dumping_recorder(session_root, watch_fn, thread_name_filter))
