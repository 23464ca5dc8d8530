"""What was kept of a run, for a replay to start from."""

from dataclasses import dataclass, field
from typing import Any

from graphdbg.model.values import Array


@dataclass
class KeptValues:
    known: dict[str, Any] = field(default_factory=dict)
    """Tensors outside every loop and branch."""
    before: dict[str, Array] = field(default_factory=dict)
    after: dict[str, Array] = field(default_factory=dict)
    only_after: set[str] = field(default_factory=set)
    """Variables that are written once, and whose earlier values were not kept."""
    uninitialized: set[str] = field(default_factory=set)
    executions: dict[str, list[Array]] = field(default_factory=dict)
    """Each value of the tensors that could not be fetched, such as those in a loop."""
    suspects: set[str] = field(default_factory=set)
    """Non-finite results, which are recomputed to see if the replay shows the fault."""
    failed: bool = False
    may_redraw: bool = False
    """Whether a failed run's random numbers, which were not kept, may be drawn anew."""
