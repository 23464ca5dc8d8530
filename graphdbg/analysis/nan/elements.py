"""Which elements of an op's input can have made which elements of its output bad.

Where no rule knows the op, every bad element of every input counts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphdbg.model.values import Array

Shape = tuple[int, ...]

ELEMENTWISE = frozenset(
    """
    abs acos acosh add addcdiv addcmul addn asin asinh assign assignadd assignsub atan atan2 atanh
    broadcastto cast ceil checknumerics clamp clampmax clampmin clip clipbyvalue clone cos cosh
    digamma div divnonan elu elugrad erf exp expand expm1 floor floordiv gelu gelubackward
    identity leakyrelu leakyrelugrad lerp lgamma log log10 log1p log2 logit maskedfill maximum
    minimum mod mul mulnonan neg pow read reciprocal reciprocalgrad relu relu6 relugrad round
    rsqrt rsqrtgrad rsub select selu sigmoid sigmoidbackward sigmoidgrad sign silu sin sinh
    softplus softplusgrad sqrt sqrtgrad square squareddifference stopgradient sub switch tan tanh
    tanhbackward tanhgrad thresholdbackward xdivy xlogy
    """.split()  # noqa: SIM905
)
REDUCTIONS = frozenset(["sum", "mean", "max", "min", "prod", "logsumexp", "sumtoshape"])


@dataclass
class Use:
    """One input of one execution of an op."""

    op: str
    attrs: Mapping[str, Any]
    position: int
    shapes: Sequence[Shape | None]
    out_shape: Shape
    value: Callable[[int], Array | None]
    """Loads another input."""

    @property
    def shape(self) -> Shape:
        return self.shapes[self.position] or ()

    def setting(self, position: int, *names: str) -> Any:
        """What one framework passes as an input and another as an attribute."""
        for name in names:
            if self.attrs.get(name) is not None:
                return self.attrs[name]
        value = self.value(position) if position < len(self.shapes) else None
        return None if value is None else value.tolist()


class Link(NamedTuple):
    cause: Array
    """The input's bad elements that reach the output's."""
    effect: Array
    """The output's bad elements that they reach."""


def follow(use: Use, bad_input: Array, bad_output: Array) -> Link:
    """Takes and gives boolean masks."""
    try:
        link = _follow(use, bad_input, bad_output)
    except (ValueError, TypeError, LookupError):  # an op of the same name that works otherwise
        link = None
    return link or Link(bad_input, bad_output)


def _follow(use: Use, bad_input: Array, bad_output: Array) -> Link | None:
    if use.op in ELEMENTWISE or use.op.startswith("apply"):
        return _grouped(bad_input, bad_output & _chosen(use), _padded(use.shape, use.out_shape))
    if use.op in _MOVES:
        places = _MOVES[use.op](use, np.arange(bad_input.size).reshape(use.shape))
        places = places.reshape(use.out_shape)
        effect = bad_output & (places >= 0) & bad_input.reshape(-1)[places]
        cause = np.zeros(bad_input.size, bool)
        cause[places[effect]] = True
        return Link(cause.reshape(use.shape), effect)
    if use.op in REDUCTIONS and (kept := _kept_shape(use)) is not None:
        link = _grouped(bad_input, bad_output.reshape(kept), use.shape)
        return Link(link.cause, link.effect.reshape(use.out_shape))
    if use.op in ("softmax", "logsoftmax"):
        return _grouped(bad_input, bad_output, use.shape, mixed=softmax_axis(use.attrs))
    if use.op in ("matmul", "addmm") and min(len(use.shape), len(use.out_shape)) >= 2:
        return _through_product(use, bad_input, bad_output)
    return None


def softmax_axis(attrs: Mapping[str, Any]) -> int:
    return int(attrs.get("axis", attrs.get("dim", -1)))


def _padded(shape: Shape, like: Shape) -> Shape:
    return (1,) * (len(like) - len(shape)) + shape


def _grouped(bad_input: Array, bad_output: Array, shape: Shape, mixed: int | None = None) -> Link:
    """Elements affect each other along the axes that either side lacks, and along `mixed`."""
    source = bad_input.reshape(shape)
    sizes = zip(shape, bad_output.shape, strict=True)
    axes = {axis for axis, (given, made) in enumerate(sizes) if given != made}
    if any(1 not in (shape[axis], bad_output.shape[axis]) for axis in axes):
        raise ValueError("the shapes do not broadcast")
    along = tuple(axes if mixed is None else axes | {mixed % len(shape)})
    hit = source.any(along, keepdims=True) & bad_output.any(along, keepdims=True)
    return Link((source & hit).reshape(bad_input.shape), bad_output & hit)


def _chosen(use: Use) -> Array | bool:
    """Where a select takes this input."""
    where, taken_if = {"select": (0, 1), "maskedfill": (1, 2)}.get(use.op, (None, None))
    condition = None if where is None else use.value(where)
    if condition is None:
        return True
    if condition.ndim == 1 and len(use.out_shape) > 1 and use.attrs.get("op_type") == "Select":
        condition = condition.reshape(-1, *[1] * (len(use.out_shape) - 1))  # it chooses rows
    return condition.astype(bool) == (use.position == taken_if)  # type: ignore[no-any-return]


def _kept_shape(use: Use) -> Shape | None:
    if len(use.out_shape) == len(use.shape) or not use.out_shape or use.op == "sumtoshape":
        return _padded(use.out_shape, use.shape)
    axes = use.setting(1, "axes", "dim")
    if axes is None:
        return None
    reduced = {axis % len(use.shape) for axis in np.ravel(axes)}
    return tuple(1 if axis in reduced else size for axis, size in enumerate(use.shape))


def _through_product(use: Use, bad_input: Array, bad_output: Array) -> Link:
    side = use.position - (use.op == "addmm")
    if side < 0:
        return _grouped(bad_input, bad_output, _padded(use.shape, use.out_shape))
    flags = [("transpose_a", "adj_x"), ("transpose_b", "adj_y")][side]
    flipped = any(use.attrs.get(flag) for flag in flags)
    matrix = bad_input.swapaxes(-1, -2) if flipped else bad_input
    lines = np.asarray(matrix.any(-1 - side, keepdims=True))
    link = _grouped(lines, bad_output, _padded(lines.shape, use.out_shape))
    cause = matrix & link.cause
    return Link(cause.swapaxes(-1, -2) if flipped else cause, link.effect)


def _transposed(use: Use, places: Array) -> Array:
    if "dim0" in use.attrs:
        return places.swapaxes(use.attrs["dim0"], use.attrs["dim1"])
    return places.transpose(use.setting(1, "perm", "dims"))


def _joined(use: Use, places: Array) -> Array:
    shapes = [shape for shape in use.shapes if shape is not None and len(shape) == places.ndim]
    parts = [places if k == use.position else np.full(each, -1) for k, each in enumerate(shapes)]
    axis = use.setting(len(shapes), "axis", "dim") or 0
    return np.stack(parts, axis) if use.op == "pack" else np.concatenate(parts, axis)


def _gathered(use: Use, places: Array) -> Array:
    indices = use.value(1)
    if indices is None or use.attrs.get("batch_dims"):
        raise ValueError("the indices are not known")
    return np.asarray(places.take(indices, use.setting(2, "axis", "dim") or 0))


def _strided(use: Use, places: Array) -> Array:
    if "index" in use.attrs:  # as NumPy's own index, with each slice as [start, stop, step]
        items = use.attrs["index"]
        index = [slice(*k) if isinstance(k, list) else ... if k == "..." else k for k in items]
        return np.asarray(places[tuple(index)])
    index = []
    for k, (start, stop, step) in enumerate(zip(*map(use.setting, (1, 2, 3)), strict=True)):
        flags = {
            name.removesuffix("_mask")
            for name, bits in use.attrs.items()
            if name.endswith("_mask") and bits >> k & 1
        }
        if flags & {"ellipsis", "new_axis", "shrink_axis"}:
            index.append(... if "ellipsis" in flags else None if "new_axis" in flags else start)
        else:
            index.append(
                slice(None if "begin" in flags else start, None if "end" in flags else stop, step)
            )
    return np.asarray(places[tuple(index)])


def _sliced(use: Use, places: Array) -> Array:
    attrs, index = use.attrs, [slice(None)] * places.ndim
    if len(use.shapes) == 1:  # one axis, in attributes
        index[attrs.get("dim", 0)] = slice(attrs.get("start"), attrs.get("end"), attrs.get("step"))
    elif "Index" in attrs:  # where it starts, and its size
        index = [slice(k, k + n) for k, n in zip(use.setting(1), use.out_shape, strict=True)]
    else:  # starts, ends, and perhaps axes and steps
        starts, ends = use.setting(1), use.setting(2)
        axes, steps = use.setting(3) or range(len(starts)), use.setting(4) or [1] * len(starts)
        for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
            index[axis] = slice(*bounds)
    return places[tuple(index)]


_MOVES: dict[str, Callable[[Use, Array], Array]] = {
    "reshape": lambda use, places: places,
    "transpose": _transposed,
    "concat": _joined,
    "pack": _joined,
    "gather": _gathered,
    "stridedslice": _strided,
    "slice": _sliced,
    "indexselectop": lambda use, places: np.asarray(
        places.take(use.attrs["index"], use.attrs["dim"])
    ),
}
"""Each does to an array of flat places what the op does to its input; -1 is from elsewhere."""
