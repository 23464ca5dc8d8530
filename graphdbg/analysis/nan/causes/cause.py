"""Why an op went wrong, in words."""

from typing import NamedTuple

from graphdbg.analysis.nan.because.links import Trait


class Cause(NamedTuple):
    text: str
    remedy: str
    singular: bool = False
    """The function has a pole or a branch point there."""
    suspect: tuple[str, Trait] | None = None
    """The operand whose finite value is to blame, and what is wrong with it."""
    overflows: bool = False
    is_vague: bool = False
    """It says only what went in and came out."""
