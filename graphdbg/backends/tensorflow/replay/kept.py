"""What a replay starts from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphdbg.backends.tensorflow.graph.instructions import Instruction
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.integrations.tf_data import Source
from graphdbg.model.run import RunFacts
from graphdbg.model.values import Array

READ_AFTER_A_FAILURE = "Variables were read after the failure, and may be partly updated."
_UPDATED = (
    "To save memory, a large weight's earlier value is kept only if its update is not finite. "
    "The replay uses the updated values of the other {}."
)


@dataclass
class KeptValues:
    plan: Plan
    feeds: Mapping[str, Array]
    known: dict[str, Any]
    """Tensors outside every loop and branch."""
    before: dict[str, Array]
    after: dict[str, Array] = field(default_factory=dict)
    read_after: Callable[[], dict[str, Array]] = dict
    """Gives `after`, where that is worth reading only for a run that someone will look at."""
    only_after: set[str] = field(default_factory=set)
    """Variables that are written once, and whose earlier values were not kept."""
    uninitialized: set[str] = field(default_factory=set)
    executions: dict[str, list[Array]] = field(default_factory=dict)
    """Each value of the tensors that could not be fetched, such as those in a loop."""
    starts: dict[Instruction, Mapping[str, Any]] = field(default_factory=dict)
    """For a loop whose first iterations were not kept, its variables and carried values then."""
    suspects: set[str] = field(default_factory=set)
    """Non-finite results, which are recomputed to see if the replay shows the fault."""
    dead_ends: Sequence[str] = ()
    """The bad tensors that reach no result, such as the gradients of a skipped update."""
    failed: bool = False
    may_redraw: bool = False
    """Whether a failed run's random numbers, which were not kept, may be drawn anew."""
    layout: object = None
    """If every value was kept, an object that stands for the way in which that was done."""
    is_all_finite: bool = False
    first_scale: float | None = None
    """The loss scale, where no variable has it."""
    facts: RunFacts = field(default_factory=RunFacts)
    notes: list[str] = field(default_factory=list)
    notes_on_a_fault: list[str] = field(default_factory=list)
    pipelines: Callable[[], Mapping[str, Source]] = dict
    """By node, the input pipeline that a feed or an iterator comes from."""

    def start_from_updated(self, variables: Iterable[str]) -> None:
        """Takes the new values of variables whose old ones were let go after a finite update."""
        updated = {name: self.after[name] for name in variables if name in self.after}
        self.before |= updated
        self.only_after |= updated.keys() & self.plan.variables.written_once
        if updated:
            self.notes.append(_UPDATED.format(len(updated)))
