"""The program's session, and what is worked out once for it."""

import os
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from graphdbg.backends.onnx import private
from graphdbg.backends.onnx.replay.options import WEIGHTS_FOLDER
from graphdbg.model.errors import GraphdbgError

if TYPE_CHECKING:  # these need the onnx package, which a program need not have
    from graphdbg.backends.onnx.check.hidden_nans import Lookouts
    from graphdbg.backends.onnx.graph.model import Model
    from graphdbg.backends.onnx.replay.buffers import Copies
    from graphdbg.backends.onnx.replay.twin import Twin

_CHANGED = "The model's file has changed, so it may not be what the session runs."


def require_onnx() -> None:
    if find_spec("onnx") is None:
        raise GraphdbgError(
            "Debugging ONNX Runtime needs the onnx package. In graphdbg's folder, run: "
            'pip install ".[onnx]"'
        )


class WatchedSession:
    def __init__(self, session: Any) -> None:
        self.session = session
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self.input_types = {each.name: each.type for each in inputs}
        self.output_types = {each.name: each.type for each in session.get_outputs()}
        source = private.model_of(session)
        # The program may change its directory before the first capture.
        self._source = os.path.abspath(source) if isinstance(source, str) else source
        self._file = _HeldFile(self._source) if isinstance(self._source, str) else None
        self.notes: list[str] = []
        self.advice: dict[object, str] = {}
        """On the optimizer's passes, by the results that they change."""
        self._screeners: dict[int, ThreadPoolExecutor] = {}
        self._lookouts: dict[tuple[str, ...], Lookouts | None] = {}
        self._lock = threading.Lock()
        self._copies = self._copied_buffers()

    def screener(self) -> ThreadPoolExecutor:
        """One for each process, since a fork leaves the thread behind."""
        if os.getpid() not in self._screeners:
            self._screeners = {os.getpid(): ThreadPoolExecutor(1, "graphdbg-screen")}
        return self._screeners[os.getpid()]

    def lookouts(self, results: tuple[str, ...]) -> "Lookouts | None":
        """None if no fault can hide from these results. A failure is raised only once."""
        with self._lock:
            if results not in self._lookouts:
                try:
                    self._lookouts[results] = self._new_lookouts(results)
                except Exception as error:
                    self._lookouts[results] = None
                    raise GraphdbgError(f"only its results are checked. {error}") from error
            return self._lookouts[results]

    def _new_lookouts(self, results: tuple[str, ...]) -> "Lookouts | None":
        require_onnx()
        from graphdbg.backends.onnx.check.hidden_nans import lookouts_for

        # A guard does not keep the model, which holds a copy of the weights.
        model = self.twin.model if "twin" in vars(self) else self._model()
        return lookouts_for(self.session, model, results)

    @cached_property
    def twin(self) -> "Twin":
        require_onnx()
        from graphdbg.backends.onnx.replay.twin import Twin

        return Twin(self.session, self._model())

    def _model(self) -> "Model":
        from graphdbg.backends.onnx.graph.model import Model

        if self._file and self._file.has_changed() and _CHANGED not in self.notes:
            self.notes.append(_CHANGED)
        source = self._file.source() if self._file else self._source
        return Model(source, self._weights_folder(), self._copies)

    def _copied_buffers(self) -> "Copies | None":
        """Now, since the program is free to drop them."""
        if private.options_as_given(self.session) is None or find_spec("onnx") is None:
            return None
        from graphdbg.backends.onnx.graph.model import parsed
        from graphdbg.backends.onnx.replay import buffers

        copies = None
        try:
            if buffers.may_have_buffers(self.session, self._source):
                copies = buffers.copy_buffers(
                    self.session, parsed(self._source), self._weights_folder()
                )
        except (GraphdbgError, OSError, ValueError) as error:
            self.notes.append(f"Any weights that were given in memory are not used here: {error}")
        if copies and copies.are_lost:
            warnings.warn(f"graphdbg: {buffers.LOST}", RuntimeWarning, stacklevel=1)
        return copies

    def _weights_folder(self) -> str:
        if isinstance(self._source, str):
            return os.path.dirname(self._source)
        with suppress(RuntimeError):  # raised if the entry is not set
            return str(self.session.get_session_options().get_session_config_entry(WEIGHTS_FOLDER))
        return ""


class _HeldFile:
    """Keeps a model's file open, so that it can be read after it was deleted or replaced."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        if os.name == "posix":  # elsewhere the program could no longer delete it
            with suppress(OSError):
                self._descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor)
        self._modified = self._modification_time()

    def source(self) -> str | bytes:
        if self._descriptor is None:
            return self._path
        # A forked child shares the file's position, which `pread` leaves alone.
        return os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)

    def has_changed(self) -> bool:
        return self._modification_time() != self._modified

    def _modification_time(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._path if self._descriptor is None else self._descriptor).st_mtime_ns
        return None
