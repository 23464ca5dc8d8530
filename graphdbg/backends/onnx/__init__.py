"""The adapter for ONNX Runtime.

A session gives only its declared outputs, and a model has no state. So the program's own session
makes every call untouched, and all else comes from further sessions of the same model, given the
same feeds. The *twin* has graph optimization off and every value as an output; it is built only
when a run is asked for. It is a chain of *segments*, each a session of its own, if the model has
bodies to see into or its values would not fit. A check builds sessions only for a model in which a
fault can hide from the results, as under an ArgMax.

A program may have onnxruntime and lack the onnx package, which is therefore imported late.
"""

from collections.abc import Callable
from typing import Any

from graphdbg.backends.onnx.ops import TRANSLATION
from graphdbg.backends.protocol import Adapter, Observer


class OnnxAdapter(Adapter):
    title = "ONNX Runtime"
    module = "onnxruntime"
    packages = frozenset(["onnxruntime"])
    targets = "an ONNX Runtime InferenceSession"
    translation = TRANSLATION

    def claims(self, target: object) -> bool:
        import onnxruntime

        return isinstance(target, onnxruntime.InferenceSession)

    def stand_in(self, target: Any, observer: Observer) -> Any:
        from graphdbg.backends.onnx.intercept.attach import stand_in_for

        return stand_in_for(target, observer)

    def attach(self, observer: Observer) -> Callable[[], None]:
        from graphdbg.backends.onnx.intercept.attach import observe_sessions

        return observe_sessions(observer)


ADAPTER = OnnxAdapter()
