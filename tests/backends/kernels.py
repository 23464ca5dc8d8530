"""What each framework's `kernels.py` gives to test_conformance.py."""

from dataclasses import dataclass, field
from typing import Any

MATRIX = (3, 4)


@dataclass
class Kernel:
    """A small program around one op, whose float inputs have these shapes."""

    op_type: str
    build: Any
    shapes: tuple = (MATRIX,)
    options: dict = field(default_factory=dict)
    """For the framework's own `prepare`."""
