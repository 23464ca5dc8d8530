"""Which of TensorFlow's errors are worth a replay."""

import tensorflow as tf

from graphdbg.backends.execution import Execution

_NOT_ABOUT_VALUES = (
    MemoryError,
    TimeoutError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnavailableError,
)


def ends_the_data(error: Exception) -> bool:
    return isinstance(error, StopIteration | tf.errors.OutOfRangeError)


def can_replay(error: Exception) -> bool:
    return not isinstance(error, _NOT_ABOUT_VALUES)


class GraphExecution(Execution):
    """Of a session's run or a function's call."""

    def is_routine(self, error: Exception) -> bool:
        """Any other error than an op's comes from bad arguments, before the graph has run."""
        return ends_the_data(error) or not isinstance(error, tf.errors.OpError)

    def can_replay(self, error: Exception) -> bool:
        return can_replay(error)
