"""Why an op went wrong: a code for the program, and words for the user."""

from enum import Enum, auto
from typing import NamedTuple

from graphdbg.analysis.nan.because.links import Defect


class Code(Enum):
    """The kinds of cause. Two faults at one line are the same fault if they have one code."""

    LOG_OF_ZERO = auto()
    OUTSIDE_THE_DOMAIN = auto()
    DIVISION_BY_ZERO = auto()
    ZERO_BY_ZERO = auto()
    OVERFLOW = auto()
    INFINITIES_MET = auto()
    """As in inf - inf, inf / inf or 0 * inf."""
    MASKED_ROW = auto()
    TOO_FEW_ELEMENTS = auto()
    NO_EPSILON = auto()
    BAD_MATRIX = auto()
    OUT_OF_RANGE = auto()
    """Of a label or an index."""
    UNALIGNABLE = auto()
    UNINITIALISED = auto()
    GIVEN = auto()
    """No op of the run computed it."""
    LEAK = auto()
    NOT_REPRODUCED = auto()
    UNKNOWN = auto()
    """The text says only what went in and what came out."""


class Cause(NamedTuple):
    code: Code
    text: str
    remedy: str
    singular: bool = False
    """The function has a pole or a branch point there."""
    suspect: tuple[str, Defect] | None = None
    """The operand whose finite value is to blame, and what is wrong with it."""

    @property
    def overflows(self) -> bool:
        return self.code is Code.OVERFLOW
