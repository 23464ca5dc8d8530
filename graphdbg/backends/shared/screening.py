"""Which tensors need no look, to tell that a whole run is finite."""

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from graphdbg.model.ops import Flow, Meaning, Op
from graphdbg.model.values import Array, count_non_finite

Tensor = TypeVar("Tensor", bound=Hashable)

_EMPTY_STAYS_EMPTY = (Flow.ELEMENTWISE, Flow.RESHAPE, Flow.TRANSPOSE, Flow.STACK)


class Screening(NamedTuple, Generic[Tensor]):
    covered: set[Tensor]
    """A fault in one of these shows in a visible tensor that is not covered."""
    sized: set[Tensor]
    """That holds only if none of these is empty. Each of them is visible."""


def screening(
    ops: Sequence[tuple[Meaning, Sequence[Tensor], Tensor]], visible: Container[Tensor]
) -> Screening[Tensor]:
    """`ops` gives each op's meaning, inputs and first output, in the order of execution.

    An op whose kernel may be rewritten, or whose output holds no floats, must be left out.
    """
    found: Screening[Tensor] = Screening(set(), set())
    not_empty: set[Tensor] = set()
    for meaning, inputs, output in reversed(ops):
        shown: Iterable[Tensor] = [inputs[k] for k in meaning.shown]
        if not shown or not (output in not_empty or output in visible):
            continue
        if output not in not_empty:
            found.sized.add(output)
        found.covered.update(shown)
        if meaning.op.flow in _EMPTY_STAYS_EMPTY:
            not_empty.update(shown)
    return found


def may_hide_a_fault(op: Op, makes_floats: bool, given: Iterable[Array]) -> bool:
    """By making an integer of a NaN, or a zero of an infinite norm. `given` is read only if so."""
    if op.decides and not makes_floats:
        return any(x and (x.nan or op.name == "cast") for x in map(count_non_finite, given))
    divisors = list(given)[-1:] if op.name == "div" else []
    return any(each.size == 1 and np.isinf(each) for each in divisors)
