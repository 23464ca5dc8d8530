"""What a run raises when an op fails."""

from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from graphdbg.mini.graph import Operation


class OpError(Exception):
    def __init__(self, op: "Operation", message: str) -> None:
        super().__init__(f"{op.name} ({op.type}): {message}")
        self.op, self.message = op, message


class InvalidArgumentError(OpError):
    """An op got values that it cannot work on."""


class FailedPreconditionError(OpError):
    """An op needs a variable that has no value yet."""


def missing(module: str, name: str) -> AttributeError:
    return AttributeError(
        f"{module} has no {name}: it is only a small part of TensorFlow 1. For the rest, install "
        "TensorFlow and use `import tensorflow.compat.v1 as tf`; graphdbg works on that too."
    )


def no_such_member(owner: object, name: str) -> NoReturn:
    """Serves as a class's `__getattr__`."""
    raise missing(f"{__package__}.{type(owner).__name__}", name)


def __getattr__(name: str) -> NoReturn:
    raise missing(__name__, name)
