"""The program's session, and what is worked out once for it."""

import os
import threading
import warnings
from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from graphdbg.backends.onnx import private
from graphdbg.backends.onnx.graph.source import ModelSource
from graphdbg.backends.onnx.replay.options import CPU, WEIGHTS_FOLDER, entry_of
from graphdbg.model.errors import GraphdbgError

if TYPE_CHECKING:  # these need the onnx package, which a program need not have
    from graphdbg.backends.onnx.check.hidden_nans import Lookouts
    from graphdbg.backends.onnx.graph.model import Model
    from graphdbg.backends.onnx.replay.buffers import Copies
    from graphdbg.backends.onnx.replay.twin import Twin

_CHANGED = "The model's file has changed, so it may not be what the session runs."
_ON_A_DEVICE = (
    "A NaN could vanish in {}, so each call is made twice, and its weights go to the device again "
    "each time. To avoid that, have the model return that node's input too."
)


def require_onnx() -> None:
    if find_spec("onnx") is None:
        raise GraphdbgError(
            "Debugging ONNX Runtime needs the onnx package. In graphdbg's folder, run: "
            'pip install ".[onnx]"'
        )


class WatchedSession:
    def __init__(self, session: Any, say_once: Callable[[str, str], None]) -> None:
        self.session, self.say_once = session, say_once
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self.input_types = {each.name: each.type for each in inputs}
        self.output_types = {each.name: each.type for each in session.get_outputs()}
        self._source = ModelSource(private.model_of(session))
        self.notes: list[str] = []
        self.advice: dict[object, str] = {}
        """On the optimizer's passes, by the results that they change."""
        self._lookouts: dict[tuple[str, ...], Lookouts | None] = {}
        self._lock = threading.RLock()
        self._copies = self._copied_buffers()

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
        from graphdbg.backends.onnx.check.hidden_nans import Lookouts, lookouts_in

        if self._copies and self._copies.are_lost:
            return None
        model = self._model(with_weights=False)
        found = lookouts_in(model, results)
        if not found:
            return None
        made = Lookouts(self.session, model, self._source, found, self.say_once)
        if made.feeds_weights and self.session.get_providers()[0] not in CPU:
            self.say_once("twice", _ON_A_DEVICE.format(found[0].node))
        return made

    @cached_property
    def twin(self) -> "Twin":
        require_onnx()
        from graphdbg.backends.onnx.replay.twin import Twin

        return Twin(self.session, self._model(with_weights=True))

    def _model(self, with_weights: bool) -> "Model":
        from graphdbg.backends.onnx.graph.model import Model

        if self._source.has_changed() and _CHANGED not in self.notes:
            self.notes.append(_CHANGED)
        proto = self._source.parsed(with_weights)
        return Model(proto, self._weights_folder(), self._copies, needs_types=not with_weights)

    def _copied_buffers(self) -> "Copies | None":
        """Now, since the program is free to drop them."""
        can_copy = hasattr(os, "fork") and find_spec("onnx") is not None
        if private.options_as_given(self.session) is None or not can_copy:
            return None
        from graphdbg.backends.onnx.replay import buffers

        copies = None
        try:
            proto = self._source.parsed(with_weights=False)
            if any(buffers.external_tensors(proto.graph)):
                copies = buffers.copy_buffers(self.session, proto, self._weights_folder())
        except (GraphdbgError, OSError, ValueError) as error:
            self.notes.append(f"Any weights that were given in memory are not used here: {error}")
        if copies and copies.are_lost:
            warnings.warn(f"graphdbg: {buffers.LOST}", RuntimeWarning, stacklevel=1)
        return copies

    def _weights_folder(self) -> str:
        if self._source.path:
            return os.path.dirname(self._source.path)
        return entry_of(self.session.get_session_options(), WEIGHTS_FOLDER)
