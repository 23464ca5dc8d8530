"""Which process of a distributed job a NaN was born in."""

from collections.abc import Mapping

from graphdbg.analysis.nan.diagnosis import Diagnosis
from graphdbg.model.graph import Kind


def birthplaces(by_rank: Mapping[int, Diagnosis]) -> list[int]:
    """The ranks that were first to make a non-finite value themselves, and did not receive it."""
    born = {}
    for rank, diagnosis in by_rank.items():
        numbers = [
            origin.run.number
            for origin in diagnosis.origins
            if not origin.is_received and origin.node.kind is not Kind.VARIABLE
        ]
        if numbers:
            born[rank] = min(numbers)
    return sorted(rank for rank, number in born.items() if number == min(born.values()))
