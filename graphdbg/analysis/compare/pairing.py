"""Finds the tensors of two runs that stand for the same quantity.

Up to a bug, those have nearly the same values, however differently the two graphs compute them.
So values decide, and names, modules and ops only settle close cases.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.compare import errors
from graphdbg.analysis.compare.tensors import Tensor, Tensors, results_of, sketch
from graphdbg.model.graph import Kind
from graphdbg.model.ordering import grouped
from graphdbg.model.run import TensorRecord
from graphdbg.model.values import Array

_FARTHEST = 0.6
_FARTHEST_OF_FEW = 0.02
_FEW_ELEMENTS = 16
_CLOSEST = 1e-5
"""Closer than this, two candidates are equally good."""
_MOST_CANDIDATES = 8
_MOST_PERMUTED_AXES = 5
_MOST_TRIED = 200


class Layout(NamedTuple):
    tensor: Tensor
    record: TensorRecord
    axes: tuple[int, ...] | None = None
    """A transposition that the run itself has not made."""

    def value(self) -> Array:
        value = self.tensor.run.value(self.record)
        return value if self.axes is None else value.transpose(self.axes)


@dataclass(eq=False)
class Pair:
    left: Layout
    right: Layout
    is_certain: bool = False
    """The graphs themselves say that the two belong together."""
    expected: float = 0.0
    """The error that its inputs' errors and the precision explain."""

    @classmethod
    def of(cls, a: Tensor, b: Tensor, is_certain: bool = False) -> "Pair":
        return cls(Layout(a, a.layouts[0]), Layout(b, b.layouts[0]), is_certain)

    @property
    def a(self) -> Tensor:
        return self.left.tensor

    @property
    def b(self) -> Tensor:
        return self.right.tensor

    @cached_property
    def error(self) -> float:
        x, y = self.left.value(), self.right.value()
        if x.size != y.size:
            return math.inf
        if self.right.axes is not None:  # it is quicker to copy once than to walk it piece by piece
            y = np.ascontiguousarray(y)
        if self.a.is_quantized != self.b.is_quantized:
            return errors.dequantized(*((x, y) if self.a.is_quantized else (y, x))).error
        return errors.relative_error(x, y)


class Pairing:
    def __init__(self, a: Tensors, b: Tensors) -> None:
        self.a, self.b = a, b
        self.pairs: dict[Tensor, Pair] = {}
        """Under each of its two tensors."""
        self.results = self._pair_ends(_named_results(a), _named_results(b))
        self.feeds = self._pair_ends(self._named_feeds(a), self._named_feeds(b))
        if a.run.graph.translation.framework == b.run.graph.translation.framework:
            self._pair_by_name()
        self._pair_by_value(guesses_layouts=False)
        self._pair_by_value(guesses_layouts=True)
        self._pair_by_place()

    def add(self, pair: Pair) -> Pair:
        self.pairs[pair.a] = self.pairs[pair.b] = pair
        return pair

    def remove(self, pair: Pair) -> None:
        del self.pairs[pair.a], self.pairs[pair.b]

    def free(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [each for each in tensors if each not in self.pairs]

    def _free_inside(self, side: Tensors) -> list[Tensor]:
        return [each for each in self.free(side.all) if not each.is_result]

    def in_order(self) -> list[Pair]:
        return [self.pairs[each] for each in self.a.all if each in self.pairs]

    def _named_feeds(self, side: Tensors) -> dict[Tensor, str]:
        return {x: x.record.node_name for x in self.free(side.all) if x.node.kind is Kind.FEED}

    def _pair_ends(self, left: dict[Tensor, str], right: dict[Tensor, str]) -> list[Pair]:
        """Pairs results or feeds of equal size: by name, or else by value, or else in order."""
        costs = []
        for (k, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
            is_named_alike = left[a] == right[b]
            is_alike = a.count == b.count and a.holds_floats == b.holds_floats
            if is_alike or is_named_alike or len(left) == len(right) == 1:
                gap = _distances([_sketch(a)], [_sketch(b)])[0, 0] if is_alike else math.inf
                is_near = gap < _FARTHEST
                costs.append((not is_named_alike, gap if is_near else 1, not is_alike, k, j, a, b))
        costs.sort(key=lambda each: each[:5])
        return [
            self.add(_in_the_same_shape(a, b)) for *_, a, b in costs if len(self.free([a, b])) == 2
        ]

    def _pair_by_name(self) -> None:
        """A name counts only if the op and its inputs match too, since an added op shifts names."""
        named = {(x.record.tensor_name, x.record.iteration): x for x in self.b.all}
        for a in self.free(self.a.all):
            b = named.get((a.record.tensor_name, a.record.iteration))
            if b is None or b in self.pairs or a.record.shape != b.record.shape:
                continue
            given = [[x.record.tensor_name for x in each.inputs] for each in (a, b)]
            is_the_same = a.node.op_type == b.node.op_type and given[0] == given[1]
            if is_the_same and a.layouts[0] is a.record and b.layouts[0] is b.record:
                self.add(Pair.of(a, b, is_certain=bool(a.op)))

    def _pair_by_value(self, guesses_layouts: bool) -> None:
        in_a, in_b = (
            grouped(((x.count, x.holds_floats), x) for x in self._free_inside(side))
            for side in (self.a, self.b)
        )
        for kind, left in in_a.items():
            right = in_b.get(kind, [])
            ours = [Layout(each, record) for each in left for record in each.layouts]
            theirs = [Layout(each, record) for each in right for record in each.layouts]
            if guesses_layouts:
                shapes = {each.record.shape or () for each in ours}
                theirs = [x for each in right for x in _transposed_to(each, shapes)]
            for _, x, y in sorted(_candidates(ours, theirs), key=lambda each: each[0]):
                if len(self.free([x.tensor, y.tensor])) == 2:
                    self.add(Pair(x, y))

    def _pair_by_place(self) -> None:
        """Past a bug the values are no guide. A name is, or else the same op in the same module."""
        others = grouped(((x.record.shape, x.holds_floats), x) for x in self._free_inside(self.b))
        for fits in (has_the_same_name, _has_the_same_place):
            for tensor in self._free_inside(self.a):
                alike = others.get((tensor.record.shape, tensor.holds_floats), [])
                if other := next((x for x in alike[:_MOST_TRIED] if fits(tensor, x)), None):
                    alike.remove(other)
                    self.add(Pair.of(tensor, other))


def _named_results(side: Tensors) -> dict[Tensor, str]:
    return {side.of[x.order]: name for name, x in results_of(side.run) if x and x.order in side.of}


def has_the_same_name(a: Tensor, b: Tensor) -> bool:
    """A converter keeps the names of weights, and of values where the format has them."""
    if not (a.op or b.op):
        return is_named_alike(a, b)
    names = [each.node.aliases[each.record.output_slot :][:1] for each in (a, b)]
    return bool(names[0]) and names[0] == names[1]


def _has_the_same_place(a: Tensor, b: Tensor) -> bool:
    return bool(a.op) and a.op == b.op and is_in_one_module(a, b)


def _sketch(tensor: Tensor) -> Array:
    return sketch(Layout(tensor, tensor.layouts[0]).value())


def _in_the_same_shape(a: Tensor, b: Tensor) -> Pair:
    """One framework may have its channels first, and the other last."""
    pair = Pair.of(a, b, is_certain=True)
    if a.record.shape != b.record.shape and a.count == b.count:
        layouts = [pair.right, *_transposed_to(b, {a.record.shape or ()})]
        gaps = _distances([_sketch(a)], [sketch(each.value()) for each in layouts])
        pair.right = layouts[int(gaps.argmin())]
    return pair


def _transposed_to(tensor: Tensor, shapes: set[tuple[int, ...]]) -> Iterator[Layout]:
    record = tensor.layouts[0]
    shape = record.shape or ()
    if 1 < len(shape) <= _MOST_PERMUTED_AXES:
        long = [k for k, size in enumerate(shape) if size > 1]
        seen = {tuple(long)}
        for axes in itertools.permutations(range(len(shape))):
            order = tuple(k for k in axes if k in long)
            if order not in seen and tuple(shape[k] for k in axes) in shapes:
                seen.add(order)
                yield Layout(tensor, record, axes)


@np.errstate(all="ignore")
def _distances(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Between each two sketches, relative to the larger. A few huge values must not decide it."""
    x, y = (np.sign(each) * np.sqrt(np.abs(each)) for each in map(np.stack, (left, right)))
    norms = (x * x).sum(1)[:, None], (y * y).sum(1)[None]
    squares = np.maximum(norms[0] + norms[1] - 2 * x @ y.T, 0)
    return np.asarray(np.nan_to_num(np.sqrt(squares / np.maximum(*norms))))


@np.errstate(all="ignore")
def _standardized(sketches: Sequence[Array]) -> list[Array]:
    """Whatever the scale and the zero point, a quantized tensor then equals its original."""
    return [np.nan_to_num((each - each.mean()) / each.std()) for each in sketches]


def _candidates(
    ours: Sequence[Layout], theirs: Sequence[Layout]
) -> Iterator[tuple[float, Layout, Layout]]:
    if not (ours and theirs):
        return
    left, right = ([sketch(each.value()) for each in side] for side in (ours, theirs))
    gaps = _distances(left, right)
    quantized = [np.array([x.tensor.is_quantized for x in side]) for side in (ours, theirs)]
    if (is_mixed := quantized[0][:, None] != quantized[1][None]).any():
        gaps = np.where(is_mixed, _distances(_standardized(left), _standardized(right)), gaps)
    farthest = _FARTHEST if ours[0].tensor.count >= _FEW_ELEMENTS else _FARTHEST_OF_FEW
    for k, x in enumerate(ours):
        near = np.flatnonzero(gaps[k] < farthest)
        # Of many that are equal, such as tensors of ones, those at the same depth are likeliest.
        apart = np.abs(near / len(theirs) - k / len(ours))
        costs = np.log(gaps[k, near] + _CLOSEST) + apart / 10
        for j in np.argsort(costs)[:_MOST_CANDIDATES]:
            y = theirs[near[j]]
            yield float(costs[j]) + _unlikeness(x.tensor, y.tensor), x, y


def _unlikeness(a: Tensor, b: Tensor) -> float:
    """A penalty for unlike ops, modules and names, which is added to the log of the distance."""
    cost = 0.0 if a.op == b.op else 0.2
    if a.is_static != b.is_static:
        cost += 2.0
    if is_in_one_module(a, b):
        cost -= 0.5
    if is_named_alike(a, b):
        cost -= 0.5
    return cost


def is_in_one_module(a: Tensor, b: Tensor) -> bool:
    """An export may have been made of a wrapper around the model."""
    shorter, longer = sorted((a.module, b.module), key=len)
    return bool(shorter) and f".{longer}".endswith(f".{shorter}")


def is_named_alike(a: Tensor, b: Tensor) -> bool:
    shorter, longer = sorted((x.record.node_name.replace("/", ".") for x in (a, b)), key=len)
    return f".{longer}".endswith(f".{shorter}")
