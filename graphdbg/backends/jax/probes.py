"""Compiled checks. They run beside the program's own step, which is never changed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from graphdbg.backends.jax.instructions import Cond, Instruction, Loop, Scan, Value, While
from graphdbg.backends.jax.outline import Outline
from graphdbg.model.errors import GraphdbgError

Probe = Callable[[Any], Any]
"""Takes an array, and gives a number that is NaN if something is wrong with it, and else 0."""


def non_finite(value: Any) -> Any:
    return (value * 0).sum().real.astype(jnp.float32)


def nans(value: Any) -> Any:
    return jnp.where(jnp.isnan(value).any(), jnp.float32(jnp.nan), jnp.float32(0))


of_one: Probe = jax.jit(non_finite)


def of_arrays(kinds: Sequence[Hashable]) -> Callable[..., Any]:
    """Arrays of one kind are added up first, since a fused loop is quicker than many sums."""
    groups: dict[Hashable, list[int]] = {}
    for k, kind in enumerate(kinds):
        groups.setdefault(kind, []).append(k)

    def check(*values: Any) -> Any:
        sums = (reduce(lax.add, (values[k] * 0 for k in group)) for group in groups.values())
        return sum(each.sum().real.astype(jnp.float32) for each in sums)

    return jax.jit(check)  # type: ignore[no-any-return]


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

    return jax.jit(check)  # type: ignore[no-any-return]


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
        found = (self._probes[x](self._values[x]) for x in names if x in self._probes)
        return sum(found, jnp.float32(0))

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
