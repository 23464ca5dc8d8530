"""A non-finite tensor that the program would feel, and how."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from graphdbg.model.run import TensorRecord
from graphdbg.model.values import Array

Ignored = Callable[[str], bool]
"""Whether the user has exempted the node, tensor or variable of that name."""


def counts(record: TensorRecord, ignored: Ignored) -> bool:
    return not (ignored(record.tensor_name) or ignored(record.variable or ""))


class Harm(Enum):
    RESULT = auto()
    """It is a result, or state that the run left."""
    ERROR = auto()
    """It made the run raise."""
    WRONG_ANSWER = auto()
    """It became a finite result that means nothing."""
    NO_UPDATE = auto()
    """It is the norm by which gradients were clipped, which left them zero."""
    CAUGHT = auto()
    """The program tested for it or replaced it. `caught.py` alone looks for these."""


class Symptom(NamedTuple):
    record: TensorRecord
    harm: Harm = Harm.RESULT
    elements: Array | None = None
    """Those that do the harm; None stands for all that are not finite."""
    through: TensorRecord | None = None
    """The first finite tensor on the way from here."""
    result: TensorRecord | None = None
    """Where that way ends."""
    is_certain: bool = True
    """False if its elements could not be followed, and a mask on the way may have left them out."""

    def counts(self, ignored: Ignored) -> bool:
        return counts(self.record, ignored) and counts(self.through or self.record, ignored)
