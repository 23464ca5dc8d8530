"""The stand-in for an InferenceSession. It can be imported without the onnx package."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import onnxruntime

from graphdbg.backends.onnx.intercept import binding
from graphdbg.backends.onnx.intercept.call import BoundCall, SessionCall
from graphdbg.backends.onnx.intercept.session import WatchedSession, require_onnx
from graphdbg.backends.protocol import Observer, observe
from graphdbg.backends.shared.stand_in import StandIn, observe_instances

if TYPE_CHECKING:
    pass

_METHODS = ["run", "run_with_ort_values", "run_with_iobinding", "io_binding"]


def stand_in_for(target: object, observer: Observer) -> StandIn:
    require_onnx()
    return OnnxSession(target, observer)


def observe_sessions(observer: Observer) -> Callable[[], None]:
    stand_in = partial(OnnxSession, observer=observer)
    return observe_instances(onnxruntime.InferenceSession, stand_in, _METHODS)


class OnnxSession(StandIn):
    def __init__(self, target: Any, observer: Observer) -> None:
        super().__init__(target, observer)
        vars(self)["_graphdbg_subject"] = WatchedSession(target)

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        call = SessionCall(self._graphdbg_subject, "run", output_names, input_feed, run_options)
        return observe(self._graphdbg_observer, call)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        arguments = (output_names, input_dict_ort_values, run_options)
        call = SessionCall(self._graphdbg_subject, "run_with_ort_values", *arguments)
        return observe(self._graphdbg_observer, call)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> Any:
        call = BoundCall(self._graphdbg_subject, iobinding, run_options)
        return observe(self._graphdbg_observer, call)

    def io_binding(self) -> Any:
        return binding.Binding(self._graphdbg_target)
