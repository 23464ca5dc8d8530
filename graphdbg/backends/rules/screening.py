"""Which tensors need no look, to tell that a whole run is finite."""

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from graphdbg.model.ops import Flow, Meaning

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
