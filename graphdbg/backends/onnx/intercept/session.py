"""The program's session, and what is worked out once for it."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from graphdbg.backends.onnx import private
from graphdbg.backends.onnx.replay.options import WEIGHTS_FOLDER
from graphdbg.model.errors import GraphdbgError

if TYPE_CHECKING:
    from graphdbg.backends.onnx.replay.buffers import Copies
    from graphdbg.backends.onnx.replay.twin import Twin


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
        # The program may change its directory, or write the file again, before the first capture.
        self._source = os.path.abspath(source) if isinstance(source, str) else source
        self._modified = self._modification_time()
        self.notes: tuple[str, ...] = ()
        self.advice: dict[object, str] = {}
        """On the optimizer's passes, by the results that they change."""
        self.screener = ThreadPoolExecutor(1, "graphdbg-screen")
        self._copies = self._copied_buffers()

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
            self.notes = (f"Any weights that were given in memory are not used here: {error}",)
        if copies and copies.are_lost:
            warnings.warn(f"graphdbg: {buffers.LOST}", RuntimeWarning, stacklevel=1)
        return copies

    def _weights_folder(self) -> str:
        if isinstance(self._source, str):
            return os.path.dirname(self._source)
        with suppress(RuntimeError):  # raised if the entry is not set
            return str(self.session.get_session_options().get_session_config_entry(WEIGHTS_FOLDER))
        return ""

    def _modification_time(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._source).st_mtime_ns if isinstance(self._source, str) else None
        return None

    @cached_property
    def twin(self) -> "Twin":
        require_onnx()
        from graphdbg.backends.onnx.graph.model import Model
        from graphdbg.backends.onnx.replay.twin import Twin

        if self._modification_time() != self._modified:
            self.notes += ("The model's file has changed, so it may not be what the session runs.",)
        return Twin(self.session, Model(self._source, self._weights_folder(), self._copies))
