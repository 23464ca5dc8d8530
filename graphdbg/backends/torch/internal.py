"""The block in which the adapter does its own work during a step."""

from graphdbg.backends.execution import Trouble
from graphdbg.backends.torch import private


class Internal(private.Quiet):
    """No mode hears its ops, and its errors go to `trouble` and not to the program."""

    __slots__ = ("_trouble",)

    def __init__(self, trouble: Trouble | None = None) -> None:
        self._trouble = trouble

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:  # type: ignore[override]
        private.Quiet.__exit__(self)
        return error is not None and (self._trouble or Trouble()).__exit__(kind, error, None)
