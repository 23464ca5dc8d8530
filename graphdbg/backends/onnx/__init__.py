"""The adapter for ONNX Runtime."""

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
