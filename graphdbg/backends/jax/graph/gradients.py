"""Finds the instructions that belong to a gradient, and the forward op of each.

JAX says only which equations it has transposed. The factors that they use, such as the
1 / (2 sqrt(x)) of a square root, are computed in the forward pass, at the same place in the code.
"""

from bisect import bisect_right
from collections.abc import Hashable, Sequence

from graphdbg.backends.jax.graph.instructions import Instruction, Value
from graphdbg.backends.jax.graph.tracebacks import Tracebacks
from graphdbg.model.graph import Kind
from graphdbg.model.ordering import reachable

_PLUMBING = ("carry", "scan_slice", "scan_list", "scan_stack", "while_result")


def link_gradients(instructions: Sequence[Instruction], tracebacks: Tracebacks) -> None:
    """Sets `forward`. `instructions` are all of a program's, in the order of execution."""
    primal, order = _primal(instructions), {each: k for k, each in enumerate(instructions)}
    written_at: dict[Hashable, list[Instruction]] = {}
    within: dict[Hashable, list[Instruction]] = {}
    for each in instructions:
        if not each.context.is_in_a_derivative:
            continue
        keys = tracebacks.keys(each.context)
        sought = () if each in primal else keys[:1] if each.context.is_recomputed else keys
        # Only a rule stands for a whole call. Elsewhere in a call, an op that serves nothing but a
        # gradient, as the last ones do under `jax.grad`, is still a forward op.
        is_for_a_call = each.context.is_transposed or tracebacks.is_in_any_rule(each.context)
        candidates = next(
            filter(None, map((within if is_for_a_call else written_at).get, sought)), None
        )
        # One place has one op. JAX leaves others there, unused, in a second derivative.
        if not candidates and keys and not tracebacks.is_in_a_rule(each.context):
            candidates = [x for x in within.get(keys[0], [])[-1:] if _are_unlike(x, each)]
        # The rule of a factorization puts many ops at its place, some before the op itself.
        factorization = tracebacks.factorization(each.context)
        is_the_op = each.op_type == factorization
        is_forward = not each.context.is_transposed
        if candidates and not (is_the_op and is_forward and not each.context.is_recomputed):
            each.forward = _likeliest(each, candidates, order)
        elif is_forward and each.op_type not in _PLUMBING and (is_the_op or not factorization):
            for key in keys:
                within.setdefault(key, []).append(each)
            if keys:
                written_at.setdefault(keys[0], []).append(each)


def _are_unlike(*ops: Instruction) -> bool:
    """`vmap` adds ops that only move elements about."""
    is_arithmetic = all(each.meaning.op.makes_faults and each.apply for each in ops)
    return is_arithmetic and len({each.op_type for each in ops}) > 1


def _primal(instructions: Sequence[Instruction]) -> set[Instruction]:
    """Those that are of use to something other than a gradient, or of no use at all."""
    used = {value.instruction for each in instructions for value in each.inputs}
    ends = (x for x in instructions if not x.context.is_differentiated or x not in used)
    return reachable(
        (each for each in ends if not each.context.is_transposed),
        lambda each: [
            x.instruction
            for x in each.inputs
            if not x.instruction.context.is_transposed and x.instruction.kind is Kind.OP
        ],
    )


def _likeliest(
    gradient: Instruction, candidates: list[Instruction], order: dict[Instruction, int]
) -> Instruction:
    """A line in a Python loop has made many ops."""
    if len(candidates) == 1:
        return candidates[0]
    given = [each.instruction for each in gradient.inputs]
    near = {*given, *(each.forward for each in given if not each.context.is_transposed)}
    # The backward pass goes through the forward ops in reverse.
    reached = [order[x.forward] for x in given if x.forward and x.context.is_transposed]
    end = bisect_right(candidates, min(reached), key=order.__getitem__) if reached else None
    nearest = candidates[:end][:-9:-1] or candidates[:1]
    inputs: set[Value] = set(gradient.inputs)
    related = (x for x in nearest if x in near or not inputs.isdisjoint(x.inputs))
    return next(related, nearest[0])
