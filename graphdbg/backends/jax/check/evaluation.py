"""Compiles a part of a step into a function of its own, which probes the values inside."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.graph.instructions import (
    Cond,
    Instruction,
    Loop,
    Scan,
    Value,
    While,
    all_in,
)
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.model.ordering import reachable

Probe = Callable[[Sequence[Any]], Any]
"""Takes the arrays that have this probe, and gives float32 numbers."""


def inside(
    outline: Outline,
    probes: Mapping[Value, Probe],
    taps: Sequence[Value] = (),
    width: int = 1,
    probes_each_condition: bool = True,
) -> Callable[..., tuple[Any, list[Any]]]:
    """A function that computes only as much of the program as the probes and the taps need.

    It takes the arguments, and the real results if there are any, which then spare it some work.
    It gives the sum of the probes, as `width` numbers, and the values of the taps. The sum is NaN
    if it needed a callback, which must not be called again.

    Without `probes_each_condition`, a `while`'s condition is probed only when it ends the loop.
    """
    wanted = {each.instruction for each in (*probes, *taps)}
    needed = reachable([*probes, *taps], lambda each: each.sources)
    body = _needed_for(wanted, outline.body)

    def check(given: Sequence[Any], results: Sequence[Any]) -> tuple[Any, list[Any]]:
        known = dict(zip((each.inputs[0] for each in outline.results), results, strict=False))
        pairs = zip(map(Value, outline.arguments), given, strict=True)
        values = {name: as_type_of(name, value) for name, value in pairs}
        values |= {Value(each): constant_of(each) for each in outline.constants}
        evaluation = _Evaluation(probes, values, known, needed, width, probes_each_condition)
        found = evaluation.probed(list(values)) + evaluation.run(body)
        return found, [values[each] for each in taps]

    return compiled(check)


def _needed_for(wanted: set[Instruction], body: Sequence[Instruction]) -> list[Instruction]:
    """A loop or a branch is taken whole."""
    needed, kept = set(wanted), []
    for outer in reversed(body):
        parts = list(all_in([outer]))
        if not needed.isdisjoint(parts):
            needed.update(x.instruction for each in parts for x in each.inputs)
            kept.append(outer)
    return kept[::-1]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The instructions have no shardings, so under an explicit mesh the compiler must choose."""

    def unsharded(*given: Any) -> Any:
        meshes = (jax.typeof(each).sharding.mesh for each in jax.tree.leaves(given))
        if mesh := next((each for each in meshes if each.explicit_axes), None):
            whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
            return jax.sharding.auto_axes(function, out_sharding=whole)(*given)
        return function(*given)

    return jax.jit(unsharded)  # type: ignore[no-any-return]


def as_type_of(argument: Value, value: Any) -> Any:
    """A Python number has 64 bits in a check that has them enabled, even if the step's had not."""
    return value if arrays.is_key(value) else jnp.asarray(value, argument.aval.dtype)


def constant_of(instruction: Instruction) -> Any:
    return as_type_of(Value(instruction), instruction.constant)


@dataclass
class _Evaluation:
    """Under a trace."""

    _probes: Mapping[Value, Probe]
    _values: dict[Value, Any]
    _known: Mapping[Value, Any]
    _needed: set[Value]
    _width: int
    _probes_each_condition: bool

    def _nothing(self) -> Any:
        return jnp.zeros(self._width, jnp.float32)

    def probed(self, names: Sequence[Value]) -> Any:
        by_probe: dict[Probe, list[Any]] = {}
        for each in filter(self._probes.__contains__, names):
            by_probe.setdefault(self._probes[each], []).append(self._values[each])
        return sum((probe(values) for probe, values in by_probe.items()), self._nothing())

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
                self._set(each.outputs, [jnp.zeros(x.shape, x.dtype) for x in each.avals])
                if not self._needed.isdisjoint(each.outputs):
                    found.append(jnp.float32(jnp.nan))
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

        first = self._carried(scan, 0), self._nothing()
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
            in_condition = self._iteration(loop, state[0], loop.test)
            found = state[1] + self.run(loop.body)
            if self._probes_each_condition:
                found += in_condition
            return self._carried(loop, 1), found

        last, found = lax.while_loop(goes_on, body, (self._carried(loop, 0), self._nothing()))
        return found + self._iteration(loop, last, loop.test)

    def _cond(self, cond: Cond) -> Any:
        def branch(k: int) -> Callable[[], Any]:
            return lambda: (self.run(cond.branches[k]), self._get(cond.results(k)))

        branches = list(map(branch, range(len(cond.branches))))
        found, made = lax.switch(self._values[cond.inputs[0]], branches)
        self._set(cond.outputs, made)
        return found + self.probed(cond.outputs)
