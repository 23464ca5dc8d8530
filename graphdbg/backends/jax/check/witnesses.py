"""Rules out a lost update from a few results, so that the gradients need not be computed twice.

Had the gradient norm been infinite, or the test of the gradients failed, the new weights and
moments would not depend on the gradients at all. So a corner of a few of them can be predicted
from the arguments alone, at almost no cost. A real result that differs from its prediction is a
*witness* that this did not happen.

The gradients are not known to the prediction. It is made twice, with different numbers in their
place, and only the elements on which both agree can be witnesses.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from jax import lax
from jax import numpy as jnp

from graphdbg.backends.jax.check.hiding_places import Sign
from graphdbg.backends.jax.check.slices import Slice, Tallier, compiled
from graphdbg.backends.jax.graph.instructions import Cond, Instruction, Loop, Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.model.graph import Kind
from graphdbg.model.ordering import reachable

_MOST_RESULTS = 9
"""For each sign. If they are no witnesses, the step is looked into in full."""
_CORNER = 16
_ROUNDING = 4
"""In units of the last place of the corner's largest element."""


class Witnesses:
    def __init__(self, outline: Outline, signs: Collection[Sign]) -> None:
        healthy = {x.scalar: not x.value for x in signs if isinstance(x.value, bool)}
        predictions = (_Prediction(outline, each, healthy) for each in signs)
        self._predictions = [each for each in predictions if each.results]
        self.signs = {each.sign for each in self._predictions}
        """Those that it can rule out."""
        self._predict = compiled(
            lambda given: [x.corners(y) for x, y in zip(self._predictions, given, strict=True)]
        )

    def predict(self, given: Sequence[Any]) -> Any:
        """Before the call, which may donate its arguments."""
        return self._predict([each.slice.arguments_among(given) for each in self._predictions])

    def rule_out(self, predicted: Any, results: Sequence[Any]) -> Any:
        """A truth value on the device: whether each sign has a witness against it."""
        return _compare(predicted, [[results[k] for k in x.results] for x in self._predictions])


@compiled
def _compare(predicted: Sequence[Any], real: Sequence[Sequence[Any]]) -> Any:
    ruled_out = []
    for expected, results in zip(predicted, real, strict=True):
        corners = jnp.concatenate(list(map(_corner, results)))
        ruled_out.append(abs(corners - expected) > jnp.concatenate(list(map(_tolerance, results))))
    return jnp.stack([each.any() for each in ruled_out]).all()


def _corner(value: Any) -> Any:
    limits = [min(x, _CORNER if k >= value.ndim - 2 else 1) for k, x in enumerate(value.shape)]
    return lax.slice(value, [0] * value.ndim, limits).real.astype(jnp.float32).ravel()


def _tolerance(result: Any) -> Any:
    """For each element of its corner. The step and the prediction may round differently."""
    corner = _corner(result)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return jnp.zeros_like(corner)
    limits = jnp.finfo(result.dtype)
    precision = max(float(limits.eps), 4 * float(jnp.finfo(jnp.float32).eps))
    return jnp.full_like(corner, _ROUNDING * precision * abs(corner).max() + float(limits.tiny))


class _Prediction:
    """What a few results would be if one sign held."""

    def __init__(self, outline: Outline, sign: Sign, healthy: Mapping[Value, bool]) -> None:
        self.sign, self._outline = sign, outline
        self._is_a_flag = isinstance(sign.value, bool)
        self._fixed = {**({} if self._is_a_flag else healthy), sign.scalar: sign.value}
        self._affected = reachable([sign.scalar], self._users)
        self.results = dict(self._predictable())
        self._gates = list(islice(self._gates_of_all(), 1))
        self.slice = Slice(outline, [*self.results.values(), *self._gates], self._is_given)

    def _users(self, value: Value) -> list[Value]:
        users = self._outline.users.get(value, ())
        return [each for each in users if not each.instruction.context.is_in_a_derivative]

    def _is_given(self, value: Value) -> bool:
        """The sign, and the gradients and all else that depends on the batch."""
        is_of_the_batch = value in self._outline.after_derivatives and value not in self._affected
        is_unknown = is_of_the_batch or value.instruction.context.is_in_a_derivative
        return value in self._fixed or (is_unknown and _holds_numbers(value))

    def _made_from(self, value: Value) -> set[Value]:
        return reachable([value], lambda each: () if self._is_given(each) else each.sources)

    def _is_cheap(self, value: Value) -> bool:
        """Whether it can be predicted with no loop and no callback."""
        ops = (x.instruction for x in self._made_from(value) if not self._is_given(x))
        return all(
            (x.apply or x.kind is not Kind.OP or isinstance(x, Cond)) and not _is_in_a_loop(x)
            for x in ops
        )

    def _predictable(self) -> Iterator[tuple[int, Value]]:
        """Small results, taken evenly from all, so that there are moments as well as weights."""
        if _is_in_a_loop(self.sign.scalar.instruction):
            return
        results = enumerate(each.inputs[0] for each in self._outline.results)
        affected = {k: x for k, x in results if x in self._affected and _holds_numbers(x)}
        for part in np.array_split(list(affected), _MOST_RESULTS):
            by_size = sorted(part.tolist(), key=lambda k: affected[k].aval.size)
            yield from islice(((k, affected[k]) for k in by_size if self._is_cheap(affected[k])), 1)

    def _gates_of_all(self) -> Iterator[Value]:
        """Truth values without which the sign affects no result, as while gradients accumulate."""
        gates = dict.fromkeys(_gate_of(x, y) for y in self._affected for x in y.sources)
        for gate in (x for x in gates if x and x not in self._affected):

            def ungated(value: Value, gate: Value = gate) -> list[Value]:
                return [each for each in self._users(value) if _gate_of(value, each) != gate]

            given = filter(self._is_given, self._made_from(gate))
            is_known = self._is_cheap(gate) and all(each in self._fixed for each in given)
            if is_known and not reachable([self.sign.scalar], ungated) & self._outline.returned:
                yield gate

    def corners(self, arguments: Sequence[Any]) -> Any:
        """Under a trace. An element that depends on the gradients is NaN, and is no witness.

        Where any finite element would be a witness, the prediction is infinite.
        """
        # A flag says only that some gradient is bad, so the others may or may not be.
        placeholders = (100.0, math.nan) if self._is_a_flag else (100.0, 0.0)
        gate = Tallier(self._gates, np.True_, lambda _, seen: seen[self._gates[0]])
        both = [self.slice.evaluate(arguments, gate, self._given(each)) for each in placeholders]
        x, y = (jnp.concatenate(list(map(_corner, z.get(self.results.values())))) for z in both)
        is_harmless = ~both[0].seen.tally
        would_show = False if self._is_a_flag else jnp.isnan(x) & jnp.isnan(y)
        return jnp.where(is_harmless | would_show, jnp.inf, jnp.where(x == y, x, jnp.nan))

    def _given(self, placeholder: float) -> dict[Value, Any]:
        numbers = {
            x: placeholder if x.holds_floats else placeholder == 100 for x in self.slice.given
        }
        return {
            x: jnp.full(x.aval.shape, y, x.aval.dtype) for x, y in (numbers | self._fixed).items()
        }


def _is_in_a_loop(instruction: Instruction) -> bool:
    return any(isinstance(each, Loop) for each in instruction.owners)


def _gate_of(source: Value, value: Value) -> Value | None:
    """The one truth value, if any, that must hold for the source to reach the value."""
    op_type, sources = value.instruction.op_type, value.sources
    if op_type in ("select_n", "cond") and len(sources) == 3 and source not in sources[:2]:
        gate = sources[0]
    elif op_type == "mul":
        gate = sources[0] if source == sources[1] else sources[1]
    else:
        return None
    while gate.instruction.op_type in ("broadcast_in_dim", "convert_element_type"):
        gate = gate.sources[0]
    return gate if gate.aval.dtype == bool and not gate.aval.shape else None


def _holds_numbers(value: Value) -> bool:
    dtype = getattr(value.aval, "dtype", None)
    is_plain = isinstance(dtype, np.dtype) and (value.holds_floats or dtype.kind in "biu")
    return is_plain and bool(value.aval.size)
