"""The part of a program that some values need, to be compiled into a function of its own."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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


class Tallier(NamedTuple):
    """Looks at some values each time that they are computed, and keeps a tally of what it sees."""

    values: Collection[Value] = ()
    first: Any = ()
    add: Callable[[Any, Mapping[Value, Any]], Any] = lambda tally, seen: tally
    sees_each_condition: bool = True
    """Otherwise it sees a `while`'s condition only when that ends the loop."""


class Slice:
    def __init__(
        self,
        outline: Outline,
        wanted: Iterable[Value],
        is_given: Callable[[Value], bool] = lambda value: False,
    ) -> None:
        """A value that `is_given` is not computed. A loop or a branch is taken whole."""
        used = set(wanted)
        self.needed = reachable(used, lambda each: () if is_given(each) else each.sources)
        self.body: list[Instruction] = []
        for outer in reversed(outline.body):
            parts = list(all_in([outer]))
            if any(x in used and not is_given(x) for each in parts for x in each.outputs):
                used.update(x for each in parts for x in each.inputs)
                self.body.append(outer)
        self.body.reverse()
        self.given = list(filter(is_given, used))
        self._arguments = {k: x for k, x in enumerate(map(Value, outline.arguments)) if x in used}
        self._constants = [x for x in map(Value, outline.constants) if x in used]

    def arguments_among(self, given: Sequence[Any]) -> list[Any]:
        """Those that it reads. Each argument of a compiled function costs time."""
        return [given[k] for k in self._arguments]

    def evaluate(
        self,
        arguments: Sequence[Any],
        tallier: Tallier | None = None,
        given: Mapping[Value, Any] | None = None,
    ) -> "Evaluation":
        """Under a trace."""
        outer = dict(zip(self._arguments.values(), arguments, strict=True))
        outer |= {each: each.instruction.constant for each in self._constants}
        # A Python number has 64 bits in a check that has them enabled, even if the step's had not.
        values = {
            x: y if arrays.is_key(y) else jnp.asarray(y, x.aval.dtype) for x, y in outer.items()
        }
        evaluation = Evaluation(values, given or {}, tallier or Tallier(), self.needed)
        evaluation.run(self.body)
        return evaluation


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The instructions have no shardings, so under an explicit mesh the compiler must choose."""

    def unsharded(*given: Any) -> Any:
        meshes = (jax.typeof(each).sharding.mesh for each in jax.tree.leaves(given))
        if mesh := next((each for each in meshes if each.explicit_axes), None):
            whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
            return jax.sharding.auto_axes(function, out_sharding=whole)(*given)
        return function(*given)

    return jax.jit(unsharded)  # type: ignore[no-any-return]


def values_of(outline: Outline, wanted: Sequence[Value]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function of the program's arguments. None of the values may lie in a loop or a branch."""
    part = Slice(outline, wanted)
    compute = compiled(lambda arguments: part.evaluate(arguments).get(wanted))
    return lambda given: compute(part.arguments_among(given))


class _Seen(NamedTuple):
    tally: Any
    is_blind: Any
    """It needed the answer of a callback, which must not be called again."""


class Evaluation:
    def __init__(
        self,
        values: dict[Value, Any],
        given: Mapping[Value, Any],
        tallier: Tallier,
        needed: set[Value],
    ) -> None:
        self._values, self._given, self._tallier, self._needed = values, given, tallier, needed
        self.seen = _Seen(tallier.first, jnp.array(False))
        self._look([*values, *given])

    def get(self, names: Iterable[Value]) -> list[Any]:
        return [self._given[x] if x in self._given else self._values[x] for x in names]

    def _set(self, names: Sequence[Value], values: Sequence[Any]) -> None:
        self._values.update(zip(names, values, strict=True))

    def _look(self, names: Iterable[Value]) -> None:
        if tallied := [each for each in names if each in self._tallier.values]:
            values = dict(zip(tallied, self.get(tallied), strict=True))
            self.seen = self.seen._replace(tally=self._tallier.add(self.seen.tally, values))

    def run(self, instructions: Sequence[Instruction], made: Sequence[Value] = ()) -> None:
        """The tallier is shown a body's values together, with those that were `made` for it."""
        made = list(made)
        for each in instructions:
            if isinstance(each, Scan):
                self._scan(each)
            elif isinstance(each, While):
                self._while(each)
            elif isinstance(each, Cond):
                self._cond(each)
            elif each.apply:
                self._set(each.outputs, each.apply(*self.get(each.inputs)))
                made += each.outputs
            else:
                self._set(each.outputs, [jnp.zeros(x.shape, x.dtype) for x in each.avals])
                if not self._needed.isdisjoint(each.outputs):
                    self.seen = self.seen._replace(is_blind=jnp.array(True))
        self._look(made)

    def _state(self, loop: Loop, which: int) -> tuple[list[Any], _Seen]:
        """What the loop carries into its first iteration (0), or out of one (1)."""
        return self.get(each.inputs[which] for each in loop.carries), self.seen

    def _resume(self, loop: Loop, state: Any, body: Sequence[Instruction]) -> None:
        carries, (carried, self.seen) = list(map(Value, loop.carries)), state
        self._set(carries, carried)
        self.run(body, carries)

    def _scan(self, scan: Scan) -> None:
        slices, stacks = list(map(Value, scan.slices)), list(map(Value, scan.stacks))

        def body(state: Any, given: Any) -> Any:
            self._set(slices, given)
            self._resume(scan, state, scan.body)
            self._look(slices)
            return self._state(scan, 1), self.get(each.inputs[1] for each in scan.lists)

        wholes, attrs = self.get(each.inputs[0] for each in scan.slices), scan.attrs
        last, made = lax.scan(body, self._state(scan, 0), wholes, attrs["length"], attrs["reverse"])
        self._set(stacks, made)
        self._resume(scan, last, ())
        self._look(stacks)

    def _while(self, loop: While) -> None:
        def goes_on(state: Any) -> Any:
            self._resume(loop, state, loop.test)
            return jnp.any(*self.get(loop.inputs))

        def body(state: Any) -> Any:
            self._resume(loop, state, loop.test)
            if not self._tallier.sees_each_condition:
                self.seen = state[1]
            self.run(loop.body)
            return self._state(loop, 1)

        self._resume(loop, lax.while_loop(goes_on, body, self._state(loop, 0)), loop.test)

    def _cond(self, cond: Cond) -> None:
        def branch(k: int) -> Callable[[_Seen], Any]:
            def run(seen: _Seen) -> Any:
                self.seen = seen
                self.run(cond.branches[k])
                return self.seen, self.get(cond.results(k))

            return run

        (index,), branches = self.get(cond.inputs[:1]), map(branch, range(len(cond.branches)))
        self.seen, made = lax.switch(index, list(branches), self.seen)
        self._set(cond.outputs, made)
        self._look(cond.outputs)
