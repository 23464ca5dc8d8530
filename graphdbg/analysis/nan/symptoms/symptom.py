"""A non-finite tensor that the program would feel, and how."""

from enum import Enum, auto
from typing import NamedTuple

from graphdbg.model.run import TensorRecord
from graphdbg.model.values import Array


class Harm(Enum):
    RESULT = auto()
    """It is a result, or state that the run left."""
    ERROR = auto()
    """It made the run raise."""
    WRONG_ANSWER = auto()
    """It became a finite result that means nothing."""
    NO_UPDATE = auto()
    """It is the norm by which gradients were clipped, which left them zero."""


class Symptom(NamedTuple):
    record: TensorRecord
    harm: Harm = Harm.RESULT
    elements: Array | None = None
    """Those that do the harm; None stands for all that are not finite."""
    through: TensorRecord | None = None
    """The first finite tensor on the way from here."""
    result: TensorRecord | None = None
    """Where that way ends."""
