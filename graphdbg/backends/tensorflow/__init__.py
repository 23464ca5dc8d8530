"""The adapter for TensorFlow's graph sessions."""

from collections.abc import Callable, Sequence
from typing import Any

from graphdbg.backends.protocol import Adapter, Observer
from graphdbg.backends.tensorflow.ops import TRANSLATION
from graphdbg.model.graph import Node


class TensorFlowAdapter(Adapter):
    title = "TensorFlow"
    module = "tensorflow"
    packages = frozenset(["tensorflow", "tensorflow_estimator", "keras", "tf_keras"])
    targets = "a TensorFlow Session or MonitoredSession"
    translation = TRANSLATION
    background_threads = ("QueueRunnerThread",)

    def claims(self, target: object) -> bool:
        from graphdbg.backends.tensorflow import private

        return private.is_session(target) or private.is_monitored(target)

    def stand_in(self, target: Any, observer: Observer) -> Any:
        from graphdbg.backends.tensorflow.attach import stand_in_for

        return stand_in_for(target, observer)

    def attach(self, observer: Observer) -> Callable[[], None]:
        from graphdbg.backends.tensorflow.attach import observe_sessions

        return observe_sessions(observer)

    def wrote(self, nodes: Sequence[Node]) -> bool:
        return any("T" in node.attrs and not node.aliases for node in nodes)


ADAPTER = TensorFlowAdapter()
