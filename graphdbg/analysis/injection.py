"""The experiment behind `inject`: repeat a run with one tensor changed, and see what moves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphdbg.analysis.compare.changes import Change, compare
from graphdbg.analysis.nan.diagnosis import Diagnosis, diagnose
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, as_array, dtype_named

Replay = Callable[[Mapping[str, Sequence[Array]]], Run]
"""Repeats a run. Each tensor that is named takes the given values, one for each execution."""


@dataclass
class Injection:
    run: Run
    tensor_name: str
    before: Run
    after: Run
    """Both are replays, so that rounding and rewrites in the real run do not show as changes."""

    @cached_property
    def changes(self) -> list[Change]:
        """Those of the results first, and otherwise in the order of execution."""
        fetches, aliases = self.run.fetches, self.run.graph.aliases
        results = {*fetches, *(aliases.get(each) for each in fetches)}
        found = compare(self.before, self.after, rtol=0, atol=0).changes
        return sorted(found, key=lambda change: change.after.tensor_name not in results)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """Of the run with the change."""
        return diagnose(self.after)

    @property
    def cures(self) -> bool:
        if self.after.error or self.diagnosis.origins:
            return False
        return bool(self.before.error or diagnose(self.run).origins)


def inject(
    run: Run, replay: Replay, name: str, new_value: Callable[[TensorRecord], object]
) -> Injection:
    """`new_value` is asked for each execution of the tensor, and is broadcast and cast to fit."""
    first = run.executions(name)[0]
    if first.variable:
        raise GraphdbgError(
            f"{first.tensor_name} is an update's result. Inject one of its inputs, or "
            f"{first.variable}."
        )
    run.value(first)  # raises if there is none
    values = [_fitted(new_value(each), each) for each in run.executions(first.tensor_name)]
    before, after = replay({}), replay({first.tensor_name: values})
    after.number = run.number
    return Injection(run, first.tensor_name, before, after)


def _fitted(value: object, record: TensorRecord) -> Array:
    try:
        dtype = object if record.dtype == "string" else dtype_named(record.dtype)
        with np.errstate(all="ignore"):
            return np.broadcast_to(as_array(value).astype(dtype), record.shape or ()).copy()
    except (TypeError, ValueError):
        raise GraphdbgError(
            f"{record.tensor_name} is {record.dtype} {record.shape}, and the expression gives "
            f"{type(value).__name__} of a shape or type that does not fit."
        ) from None
