"""The adapter for TensorFlow: its sessions, its functions and eager code, and Keras on it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from graphdbg.backends.protocol import Adapter, Observer
from graphdbg.backends.tensorflow.ops import TRANSLATION


class TensorFlowAdapter(Adapter):
    title = "TensorFlow"
    module = "tensorflow"
    packages = frozenset(["tensorflow", "tensorflow_estimator", "keras", "tf_keras"])
    targets = "a TensorFlow Session, tf.function, loaded model, eager step function or Keras model"
    claim_on_functions = 2
    translation = TRANSLATION
    background_threads = ("QueueRunnerThread",)

    def claims(self, target: object) -> bool:
        from graphdbg.backends.tensorflow import private
        from graphdbg.backends.tensorflow.intercept.stand_ins import is_a_target

        return private.is_session(target) or private.is_monitored(target) or is_a_target(target)

    def stand_in(self, target: Any, observer: Observer) -> Any:
        from graphdbg.backends.tensorflow import private
        from graphdbg.backends.tensorflow.intercept import stand_ins
        from graphdbg.backends.tensorflow.intercept.session import stand_ins as sessions

        is_a_session = private.is_session(target) or private.is_monitored(target)
        return (sessions if is_a_session else stand_ins).stand_in_for(target, observer)

    def attach(self, observer: Observer) -> Callable[[], None]:
        from graphdbg.backends.tensorflow.intercept.session.stand_ins import observe_sessions
        from graphdbg.backends.tensorflow.intercept.stand_ins import find_runs

        undoing = ExitStack()
        undoing.callback(observe_sessions(observer))
        undoing.callback(find_runs(observer))
        return undoing.close


ADAPTER = TensorFlowAdapter()
