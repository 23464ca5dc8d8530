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
from typing import Any

import numpy as np
from jax import lax
from jax import numpy as jnp

from graphdbg.backends.jax.check.evaluation import as_type_of, compiled, constant_of
from graphdbg.backends.jax.check.hiding_places import Sign
from graphdbg.backends.jax.graph.instructions import Cond, Loop, Value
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
        self._predictions = [each for each in predictions if each.places]
        self.signs = {each.sign for each in self._predictions}
        """Those that it can rule out."""
        needed = {x.instruction for each in self._predictions for x in each.values}
        self._arguments = {k: Value(x) for k, x in enumerate(outline.arguments) if x in needed}
        self._compiled_predict = compiled(self._predict)
        self._compiled_compare = compiled(self._compare)

    def predict(self, given: Sequence[Any]) -> Any:
        """Before the call, which may donate its arguments."""
        return self._compiled_predict([given[k] for k in self._arguments])

    def rule_out(self, predicted: Any, results: Sequence[Any]) -> Any:
        """A truth value on the device: whether each sign has a witness against it."""
        real = [[results[k] for k in each.places] for each in self._predictions]
        return self._compiled_compare(predicted, real)

    def _predict(self, given: Sequence[Any]) -> Any:
        pairs = zip(self._arguments.values(), given, strict=True)
        arguments = {name: as_type_of(name, value) for name, value in pairs}
        return jnp.concatenate([x for each in self._predictions for x in each.corners(arguments)])

    @staticmethod
    def _compare(predicted: Any, real: Sequence[Sequence[Any]]) -> Any:
        start, ruled_out = 0, []
        for results in real:
            differences = []
            for result in results:
                corner = _corner(result)
                expected, start = predicted[start : start + corner.size], start + corner.size
                differences.append(abs(corner - expected) > _tolerance(result.dtype, corner))
            ruled_out.append(jnp.concatenate(differences).any())
        return jnp.stack(ruled_out).all()


def _corner(value: Any) -> Any:
    limits = [min(x, _CORNER if k >= value.ndim - 2 else 1) for k, x in enumerate(value.shape)]
    return lax.slice(value, [0] * value.ndim, limits).real.astype(jnp.float32).ravel()


def _tolerance(dtype: Any, corner: Any) -> Any:
    """The step and the prediction are compiled apart, and so may round differently."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    precision = max(float(jnp.finfo(dtype).eps), 4 * float(jnp.finfo(jnp.float32).eps))
    return _ROUNDING * precision * abs(corner).max() + float(jnp.finfo(dtype).tiny)


class _Prediction:
    """What a few results would be if one sign held."""

    def __init__(self, outline: Outline, sign: Sign, healthy: Mapping[Value, bool]) -> None:
        self.sign, self._outline = sign, outline
        is_a_flag = isinstance(sign.value, bool)
        # A flag says only that some gradient is bad, so the others may or may not be.
        self._placeholders = (100.0, math.nan) if is_a_flag else (0.0, 100.0)
        self._fixed: dict[Value, float | bool] = {} if is_a_flag else dict(healthy)
        self._fixed[sign.scalar] = sign.value
        self._affected = reachable([sign.scalar], self._users)
        chosen = dict(self._predictable())
        self.places = list(chosen)
        self._gate = self._find_gate()
        values = set[Value]().union(*chosen.values(), self._made_from(self._gate))
        self.values = sorted(values, key=outline.order_of)

    def _users(self, value: Value) -> list[Value]:
        users = self._outline.users.get(value, ())
        return [each for each in users if not each.instruction.context.is_in_a_derivative]

    def _predictable(self) -> Iterator[tuple[int, set[Value]]]:
        """The places of some affected results, with what each is made from.

        They are small, and taken evenly from all, so that there are moments as well as weights.
        """
        if any(isinstance(each, Loop) for each in self.sign.scalar.instruction.owners):
            return
        results = enumerate(each.inputs[0] for each in self._outline.results)
        affected = {k: x for k, x in results if x in self._affected and _holds_numbers(x)}
        for part in np.array_split(list(affected), _MOST_RESULTS):
            for place in sorted(part.tolist(), key=lambda k: affected[k].aval.size):
                if values := self._made_from(affected[place]):
                    yield place, values
                    break

    def _made_from(self, value: Value | None) -> set[Value]:
        """Empty if it cannot be predicted."""
        values = reachable([value] if value else [], self._sources)
        return values if all(map(self._can_be_computed, values)) else set()

    def _find_gate(self) -> Value | None:
        """A truth value without which the sign affects no result, as while gradients accumulate."""
        gates = dict.fromkeys(_gate_of(x, y) for y in self._affected for x in y.sources)
        for gate in (each for each in gates if each and each not in self._affected):

            def ungated(value: Value, gate: Value = gate) -> list[Value]:
                return [each for each in self._users(value) if _gate_of(value, each) != gate]

            made_from = self._made_from(gate)
            is_known = made_from and not any(map(self._is_unknown, made_from))
            if is_known and reachable([self.sign.scalar], ungated).isdisjoint(
                self._outline.returned
            ):
                return gate
        return None

    def _is_unknown(self, value: Value) -> bool:
        if value.instruction.context.is_in_a_derivative:
            return True
        is_of_the_batch = value in self._outline.after_derivatives
        return is_of_the_batch and value.holds_floats and value not in self._affected

    def _sources(self, value: Value) -> Sequence[Value]:
        return () if value in self._fixed or self._is_unknown(value) else value.sources

    def _can_be_computed(self, value: Value) -> bool:
        instruction = value.instruction
        if value in self._fixed or self._is_unknown(value):
            return _holds_numbers(value)
        if any(isinstance(each, Loop) for each in instruction.owners):
            return False
        is_given = instruction.kind is not Kind.OP
        return is_given or isinstance(instruction, Cond) or instruction.apply is not None

    def corners(self, arguments: Mapping[Value, Any]) -> list[Any]:
        """Under a trace. An element that depends on the gradients is NaN, and is no witness.

        Where any finite element would be a witness, the prediction is infinite.
        """
        first, second = (self._evaluated(arguments, each) for each in self._placeholders)
        found = []
        for place in self.places:
            x, y = (
                _corner(each[self._outline.results[place].inputs[0]]) for each in (first, second)
            )
            is_harmless = ~first[self._gate] if self._gate else False
            would_show = False if isinstance(self.sign.value, bool) else jnp.isnan(x) & jnp.isnan(y)
            found.append(
                jnp.where(is_harmless | would_show, jnp.inf, jnp.where(x == y, x, jnp.nan))
            )
        return found

    def _evaluated(self, arguments: Mapping[Value, Any], placeholder: float) -> dict[Value, Any]:
        known: dict[Value, Any] = {}
        for value in self.values:
            instruction, aval = value.instruction, value.aval
            if value in self._fixed:
                known[value] = jnp.full(aval.shape, self._fixed[value], aval.dtype)
            elif self._is_unknown(value):
                number = placeholder if value.holds_floats else placeholder == 100
                known[value] = jnp.full(aval.shape, number, aval.dtype)
            elif instruction.kind is Kind.CONSTANT:
                known[value] = constant_of(instruction)
            elif instruction.kind is not Kind.OP:
                known[value] = arguments[value]
            elif instruction.apply:
                made = instruction.apply(*(known[each] for each in instruction.inputs))
                known[value] = made[value.slot]
            else:  # a `cond`, whose index comes first
                known[value] = lax.select_n(*(known[each] for each in value.sources))
        return known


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
