"""What a run raises when an op fails."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphdbg.mini.graph import Operation

__all__ = ["FailedPreconditionError", "InvalidArgumentError", "OpError"]


class OpError(Exception):
    """The failure of `op` during a run."""

    def __init__(self, op: Operation, message: str) -> None:
        super().__init__(op, message)
        self.op = op
        self.message = message

    def __str__(self) -> str:
        return f"{self.op.name} ({self.op.type}): {self.message}"


class InvalidArgumentError(OpError):
    """An op got values that it cannot work on."""


class FailedPreconditionError(OpError):
    """An op needs a variable that has no value yet."""
