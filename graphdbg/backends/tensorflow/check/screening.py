"""Which tensors to look at, to tell that all of a call's tensors are finite."""

from collections.abc import Iterable

import numpy as np

from graphdbg.backends.rules.screening import screening
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.ops import UNREAD

_VANISH_WITH_A_ZERO = ("mul", "div", "matmul")
_KEEP_A_NON_ZERO = ("identity", "reshape", "neg", "div")


def telling(program: Program, tensors: Iterable[str]) -> set[str]:
    """The fewest of these that must be checked, to tell that all of them are finite."""
    visible, dropped = program.float_tensors.intersection(tensors), _removable(program)
    pure = [x for x in program if x.role is OpRole.PURE and not visible.isdisjoint(x.outputs)]

    def in_its_body(user: Instruction) -> list[str]:  # only such an op is sure to run
        return [x if program.producer(x).op.graph is user.op.graph else "" for x in user.inputs]

    ops = [
        (each.meaning, in_its_body(each), each.outputs[0])
        for each in pure
        if each not in dropped and each.op.outputs[0].shape.num_elements()  # known, and not 0
    ]
    covered = screening(ops, visible).covered
    passing = (x for x in pure if not x.meaning.op.makes_faults and covered.isdisjoint(x.inputs))
    return visible - covered - {name for each in passing for name in each.outputs}


def fused_away(program: Program) -> set[str]:
    """The softmax in `log(softmax(x))`. A look at it would switch off the stable fused form."""
    softmaxes = (each.outputs[0] for each in program if each.type == "Softmax")
    users = ((name, program.consumers.get(name, ())) for name in softmaxes)
    return {name for name, each in users if [user.type for user in each] == ["Log"]}


def _removable(program: Program) -> set[Instruction]:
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
