"""Which fetched tensors to look at, to tell that all of a call's tensors are finite."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphdbg.backends.rules.screening import screening
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.ops import UNREAD
from graphdbg.model.values import Array, all_finite

_VANISH_WITH_A_ZERO = ("mul", "div", "matmul")
_KEEP_A_NON_ZERO = ("identity", "reshape", "neg", "div")


class QuickLook(NamedTuple):
    """Places among the fetched tensors."""

    floats: list[int]
    telling: list[int]
    """One of these is non-finite if any float is, provided that none of `sized` is empty."""
    sized: list[int]

    def all_finite(self, values: Sequence[Array], others: Sequence[Array]) -> bool:
        places = self.telling if all(values[k].size for k in self.sized) else self.floats
        return all_finite([*map(values.__getitem__, places), *others])


def quick_look(program: Program, fetched: Sequence[str]) -> QuickLook:
    places = {name: k for k, name in enumerate(fetched) if name in program.float_tensors}
    dropped = removable(program)
    ops = [
        (each.meaning, each.inputs, each.outputs[0])
        for each in program
        if each.role in (OpRole.PURE, OpRole.ROUTE)
        and each.outputs
        and each.outputs[0] not in program.fed
        and each not in dropped
    ]
    covered, sized = screening(ops, places)
    telling = [k for name, k in places.items() if name not in covered]
    return QuickLook(list(places.values()), telling, [places[name] for name in sized])


def fused_away(program: Program) -> set[str]:
    """The softmax in `log(softmax(x))`. A look at it would switch off the stable fused form."""
    softmaxes = (each.outputs[0] for each in program if each.type == "Softmax")
    users = ((name, program.consumers.get(name, ())) for name in softmaxes)
    return {name for name, each in users if [user.type for user in each] == ["Log"]}


def removable(program: Program) -> set[Instruction]:
    """Products that the graph optimizer may replace by zeros, since a factor folds to zero."""
    folded: set[str] = set()
    """Tensors that may become constants."""
    non_zero: set[str] = set()
    found = set()
    for each in program:
        meaning = each.meaning
        read = [
            name for name, role in zip(each.inputs, meaning.roles, strict=True) if role != UNREAD
        ]
        factors = read[:1] if meaning.op.name == "div" else read
        if each.role is OpRole.CONSTANT:
            value = program.constant(each)
            folded.update(each.outputs)
            if value is not None and np.all(value != 0):
                non_zero.update(each.outputs)
        elif meaning.op.name in _VANISH_WITH_A_ZERO and folded.intersection(factors) - non_zero:
            found.add(each)
            folded.update(each.outputs)
        elif each.role in (OpRole.PURE, OpRole.ROUTE) and folded.issuperset(read):
            folded.update(each.outputs)
            source = each.inputs[-1:] if each.type == "Fill" else each.inputs[:1]
            keeps = meaning.op.name in _KEEP_A_NON_ZERO or each.type in ("Fill", "Tile")
            if keeps and non_zero.issuperset(source):
                non_zero.update(each.outputs)
    return found
