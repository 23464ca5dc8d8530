"""Tells on the device whether a call's results, or all of its tensors, are finite."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check.slices import Slice, Tallier, compiled
from graphdbg.backends.jax.graph.instructions import Instruction, Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.rules.screening import screening

_MANY_ELEMENTS = 1 << 15
_TINY = 2.0**-40
"""So that no sum of finite values overflows."""


def _total(values: Iterable[Any]) -> Any:
    """A number that is finite only if all of them are.

    Small arrays of one type are added up first, since one fused loop is quicker than many sums.
    """
    groups: dict[Hashable, list[Any]] = {}
    for k, each in enumerate(values):
        groups.setdefault(jax.typeof(each) if each.size < _MANY_ELEMENTS else k, []).append(each)
    return sum(map(_total_of_alike, groups.values()), jnp.float32(0))


def _total_of_alike(group: list[Any]) -> Any:
    first = group[0]
    is_whole = not jax.typeof(first).sharding.mesh.explicit_axes
    is_a_large_matrix = first.size >= _MANY_ELEMENTS and first.ndim > 1 and is_whole
    if is_a_large_matrix and first.dtype == jnp.float32 and jax.default_backend() == "cpu":
        # There a product with a vector takes half the time of a sum.
        return (first @ jnp.full(first.shape[-1], _TINY, first.dtype)).sum()
    return reduce(lax.add, (each * 0 for each in group)).sum().real.astype(jnp.float32)


@jax.jit  # type: ignore[untyped-decorator]
def are_finite(*values: Any) -> Any:
    """A truth value on the device."""
    return jnp.isfinite(_total(values))


def holds_a_fault(value: Any) -> bool:
    """It waits for the device."""
    if not arrays.holds_floats(value):
        return False
    if not (isinstance(value, jax.Array) and private.is_on_own_devices(value)):
        return not np.isfinite(arrays.own_part(value)).all()
    with private.apart_from_options(private.has_x64() or value.dtype in ("float64", "complex128")):
        return not arrays.own_part(are_finite(value))


def _covered(instructions: Iterable[Instruction], visible: set[Value]) -> set[Value]:
    """A loop may not run at all, so an op vouches only for the tensors of its own body."""
    ops = [
        (x.meaning, x.inputs, Value(x)) for x in instructions if x.apply and Value(x).holds_floats
    ]
    owners = {(y, each.instruction.context.owner) for _, inputs, each in ops for y in inputs}
    foreign = {value for value, owner in owners if value.instruction.context.owner is not owner}
    return screening(ops, visible).covered - foreign


def places_to_check(outline: Outline) -> list[int]:
    """Leaves out those whose faults show in others, as Adam's first moment's do in the weights."""
    values = [each.inputs[0] for each in outline.results]
    covered = _covered(outline.body, set(values))
    return [k for k, value in enumerate(values) if value.holds_floats and value not in covered]


def screen_of(outline: Outline) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
    """A function of a call's arguments and results: is every tensor of its replay finite?"""
    telling = _telling(outline)
    returned = (each.inputs[0] for each in outline.results)
    places = {value: k for k, value in enumerate(returned) if value.instruction.apply}
    part = Slice(outline, telling, places.__contains__)
    tallier = Tallier(telling, np.float32(0), lambda total, values: total + _total(values.values()))

    @compiled
    def screen(arguments: Sequence[Any], results: Sequence[Any]) -> Any:
        seen = part.evaluate(arguments, tallier, dict(zip(part.given, results, strict=True))).seen
        return jnp.isfinite(seen.tally) & ~seen.is_blind

    return lambda x, y: screen(part.arguments_among(x), [y[places[each]] for each in part.given])


def _telling(outline: Outline) -> set[Value]:
    """If these are finite, so is every tensor that a replay would record."""
    given = [*outline.arguments, *outline.constants]
    every = {x for each in (*given, *outline.inner) for x in each.outputs if x.holds_floats}
    every -= {
        x for x in every if x.instruction.is_a_bad_literal or x.instruction.op_type == "scan_list"
    }
    covered, doubtful = _covered(outline.inner, every), set[Value]()
    for each in (*given, *outline.inner):
        inputs = [x.instruction for x in each.inputs]
        is_new = each.meaning.op.makes_faults and each.op_type != "literal"
        is_new = is_new or any(x.is_a_bad_literal for x in inputs)
        if is_new or any(each.inputs[k] in doubtful for k in each.meaning.shown):
            doubtful.update(each.outputs)
    return (every & doubtful) - covered
