"""What `shard_map` and its collectives compute, in terms of ordinary ops on each shard's values."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from jax import lax
from jax import numpy as jnp

Place = Mapping[Any, tuple[int, int]]
"""For each manual axis of the mesh, a shard's position along it and the size of the axis."""


def places_within(place: Place, mesh: Any, axes: Any) -> list[Place]:
    sizes = {name: size for name, size in mesh.shape.items() if name in axes}
    positions = itertools.product(*([(k, size) for k in range(size)] for size in sizes.values()))
    return [{**place, **dict(zip(sizes, each, strict=True))} for each in positions]


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def position(place: Place, axes: Any) -> tuple[int, int]:
    """Along several axes taken as one, and the size of that."""
    found = 0
    for at, size in map(place.__getitem__, _names(axes)):
        found = found * size + at
    return found, math.prod(place[name][1] for name in _names(axes))


def block(whole: Any, spec: Any, place: Place) -> Any:
    for axis, entry in enumerate(spec):
        at, count = position(place, entry)
        size = whole.shape[axis] // count
        whole = lax.slice_in_dim(whole, at * size, (at + 1) * size, 1, axis) if count > 1 else whole
    return whole


def joined(blocks: Sequence[Any], spec: Any, places: Sequence[Place], axis: int = 0) -> Any:
    """Along a mesh axis that the spec leaves out, the first shard stands for all."""
    if axis == len(spec):
        return blocks[0]
    groups: dict[int, list[int]] = {}
    for k, place in enumerate(places):
        groups.setdefault(position(place, spec[axis])[0], []).append(k)
    parts = [
        joined([blocks[k] for k in group], spec, [places[k] for k in group], axis + 1)
        for _, group in sorted(groups.items())
    ]
    return lax.concatenate(parts, axis)


def group_of(place: Place, places: Sequence[Place], parameters: Any) -> list[int]:
    """The shards that take part in a collective with this one, in order."""
    axes = _names(parameters.get("axes", parameters.get("axis_name")))
    others = [name for name in place if name not in axes]
    group = [k for k, each in enumerate(places) if all(each[x] == place[x] for x in others)]
    group.sort(key=lambda k: position(places[k], axes))
    for members in parameters.get("axis_index_groups") or ():
        if position(place, axes)[0] in members:
            return [group[k] for k in members]
    return group


def _gathered(given: Sequence[Any], own: int, parameters: Any) -> Any:
    join = jnp.concatenate if parameters["tiled"] else jnp.stack
    return join(given, parameters["all_gather_dimension"])


def _scattered(given: Sequence[Any], own: int, parameters: Any) -> Any:
    axis = parameters["scatter_dimension"]
    part = jnp.split(reduce(lax.add, given), len(given), axis)[own]
    return part if parameters["tiled"] else part.squeeze(axis)


def _exchanged(given: Sequence[Any], own: int, parameters: Any) -> Any:
    parts = [jnp.split(each, len(given), parameters["split_axis"])[own] for each in given]
    return jnp.concatenate(parts, parameters["concat_axis"])


def _permuted(given: Sequence[Any], own: int, parameters: Any) -> Any:
    senders = {receiver: sender for sender, receiver in parameters["perm"]}
    return given[senders[own]] if own in senders else jnp.zeros_like(given[own])


def _folding(op: Any) -> Callable[..., Any]:
    return lambda given, own, parameters: reduce(op, given)


COLLECTIVES: dict[str, Callable[[Sequence[Any], int, Any], Any]] = {
    **dict.fromkeys(["psum", "psum_invariant"], _folding(lax.add)),
    "pmax": _folding(lax.max),
    "pmin": _folding(lax.min),
    **dict.fromkeys(["all_gather", "all_gather_invariant", "all_gather_reduced"], _gathered),
    "reduce_scatter": _scattered,
    "all_to_all": _exchanged,
    "ppermute": _permuted,
}
"""Each takes the group's values, a shard's own place in the group, and the parameters."""
