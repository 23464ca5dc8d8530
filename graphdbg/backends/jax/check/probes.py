"""Compiled checks. They run beside the program's own step, which is never changed."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.graph.instructions import Cond, Instruction, Loop, Scan, Value, While
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.model.errors import GraphdbgError

Probe = Callable[[Sequence[Any]], Any]
"""Takes arrays, and gives a number that is finite only if nothing is wrong with them."""

_MANY_ELEMENTS = 1 << 15
_TINY = 2.0**-40
"""So that no sum of finite values overflows."""


def non_finite(values: Sequence[Any]) -> Any:
    """Small arrays of one type are added up first, since one fused loop beats many sums."""
    groups: dict[Hashable, list[Any]] = {}
    for k, each in enumerate(values):
        groups.setdefault(jax.typeof(each) if each.size < _MANY_ELEMENTS else k, []).append(each)
    return sum(map(_non_finite, groups.values()), jnp.float32(0))


def _non_finite(group: list[Any]) -> Any:
    first = group[0]
    is_whole = not jax.typeof(first).sharding.mesh.explicit_axes
    if first.size >= _MANY_ELEMENTS and first.ndim > 1 and first.dtype == jnp.float32 and is_whole:
        return (first @ jnp.full(first.shape[-1], _TINY, first.dtype)).sum()  # twice as quick
    return reduce(lax.add, (each * 0 for each in group)).sum().real.astype(jnp.float32)


def nans(values: Sequence[Any]) -> Any:
    return jnp.where(sum(jnp.isnan(each).any() for each in values), jnp.float32(jnp.nan), 0)


of_arrays: Callable[..., Any] = jax.jit(lambda *values: non_finite(values))


def is_clear(verdict: Any) -> bool:
    """It waits for the device."""
    return math.isfinite(arrays.own_part(verdict))


def inside(
    outline: Outline, probes: Mapping[Value, Probe], taps: Sequence[Value] = ()
) -> Callable[..., tuple[Any, list[Any]]]:
    """A function that computes only as much of the program as the probes and the taps need.

    It takes the arguments, and the real results if there are any, which then spare it some work.
    It gives the sum of the probes, and the values of the taps.
    """

    def check(given: Sequence[Any], results: Sequence[Any]) -> tuple[Any, list[Any]]:
        known = dict(zip((each.inputs[0] for each in outline.results), results, strict=False))
        values = dict(zip(map(Value, outline.arguments), given, strict=True))
        values |= {Value(each): _constant(each) for each in outline.constants}
        evaluation = _Evaluation(probes, values, known)
        found = evaluation.probed(list(values)) + evaluation.run(outline.body)
        return found, [values[each] for each in taps]

    def unsharded(given: Sequence[Any], results: Sequence[Any]) -> Any:
        """The instructions have no shardings, so the compiler must choose them."""
        meshes = (jax.typeof(each).sharding.mesh for each in (*given, *results))
        if mesh := next((each for each in meshes if each.explicit_axes), None):
            whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
            return jax.sharding.auto_axes(check, out_sharding=whole)(given, results)
        return check(given, results)

    return jax.jit(unsharded)  # type: ignore[no-any-return]


def _constant(instruction: Instruction) -> Any:
    is_literal = instruction.op_type == "literal"
    value = instruction.constant
    return jnp.asarray(value, instruction.avals[0].dtype) if is_literal else value


class _Evaluation:
    """Under a trace."""

    def __init__(
        self, probes: Mapping[Value, Probe], values: dict[Value, Any], known: Mapping[Value, Any]
    ) -> None:
        self._probes, self._values, self._known = probes, values, known

    def probed(self, names: Sequence[Value]) -> Any:
        by_probe: dict[Probe, list[Any]] = {}
        for each in filter(self._probes.__contains__, names):
            by_probe.setdefault(self._probes[each], []).append(self._values[each])
        return sum((probe(values) for probe, values in by_probe.items()), jnp.float32(0))

    def run(self, instructions: Sequence[Instruction]) -> Any:
        found, made = [], []
        for each in instructions:
            if isinstance(each, Scan):
                found.append(self._scan(each))
            elif isinstance(each, While):
                found.append(self._while(each))
            elif isinstance(each, Cond):
                found.append(self._cond(each))
            elif each.apply is None:
                raise GraphdbgError(f"{each.op_type} must not be run again")
            else:
                self._set(each.outputs, each.apply(*self._get(each.inputs)))
                made += each.outputs
                self._values |= {x: self._known[x] for x in each.outputs if x in self._known}
        return sum(found, self.probed(made))

    def _get(self, names: Sequence[Value]) -> list[Any]:
        return [self._values[each] for each in names]

    def _set(self, names: Sequence[Value], values: Sequence[Any]) -> None:
        self._values.update(zip(names, values, strict=True))

    def _carried(self, loop: Loop, which: int) -> list[Any]:
        return self._get([each.inputs[which] for each in loop.carries])

    def _iteration(self, loop: Loop, carried: Sequence[Any], body: Sequence[Instruction]) -> Any:
        carries = list(map(Value, loop.carries))
        self._set(carries, carried)
        return self.probed(carries) + self.run(body)

    def _scan(self, scan: Scan) -> Any:
        slices, stacks = list(map(Value, scan.slices)), list(map(Value, scan.stacks))

        def body(state: Any, given: Any) -> Any:
            self._set(slices, given)
            found = state[1] + self.probed(slices) + self._iteration(scan, state[0], scan.body)
            return (self._carried(scan, 1), found), self._get([x.inputs[1] for x in scan.lists])

        first = self._carried(scan, 0), jnp.float32(0)
        wholes = self._get([each.inputs[0] for each in scan.slices])
        (last, found), made = lax.scan(
            body, first, wholes, scan.attrs["length"], scan.attrs["reverse"]
        )
        self._set(stacks, made)
        return found + self._iteration(scan, last, ()) + self.probed(stacks)

    def _while(self, loop: While) -> Any:
        def goes_on(state: Any) -> Any:
            self._iteration(loop, state[0], loop.test)
            return jnp.any(self._values[loop.inputs[0]])

        def body(state: Any) -> Any:
            found = state[1] + self._iteration(loop, state[0], [*loop.test, *loop.body])
            return self._carried(loop, 1), found

        last, found = lax.while_loop(goes_on, body, (self._carried(loop, 0), jnp.float32(0)))
        return found + self._iteration(loop, last, loop.test)

    def _cond(self, cond: Cond) -> Any:
        def branch(k: int) -> Callable[[], Any]:
            return lambda: (self.run(cond.branches[k]), self._get(cond.results(k)))

        branches = list(map(branch, range(len(cond.branches))))
        found, made = lax.switch(self._values[cond.inputs[0]], branches)
        self._set(cond.outputs, made)
        return found + self.probed(cond.outputs)
