"""Notes the ops that make a NaN or an infinity while the program prepares its data."""

from typing import Any

from graphdbg.backends.rules import budget
from graphdbg.backends.shared import leads
from graphdbg.backends.torch import measuring
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.intercept.function_traits import Traits


def note_lead(traits: Traits, args: Any, result: Any) -> None:
    if made := measuring.faults_in(tensors_in(result)):
        # What an op in place has overwritten is not known any more.
        given = measuring.faults_in(
            [x for x in tensors_in(args) if x is not result or not traits.writes]
        )
        if budget.starts_a_fault(given, made):
            leads.note(f"torch.{traits.name}", "nan" if any(x.nan for x in made) else "inf")
