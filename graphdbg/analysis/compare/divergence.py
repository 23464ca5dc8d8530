"""Finds the first place where two runs part by more than rounding explains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphdbg.analysis.compare.errors import relative_error
from graphdbg.analysis.compare.omissions import are_left_out, identity_before, wrong_views
from graphdbg.analysis.compare.pairing import Layout, Pair, Pairing, is_named_alike
from graphdbg.analysis.compare.rounding import MARGIN, is_a_jump, set_expected_errors
from graphdbg.analysis.compare.tensors import Tensor
from graphdbg.model.modules import dotted, enclosing
from graphdbg.model.ordering import reachable
from graphdbg.model.values import Array, widened

_WRONG = 0.5
"""A result with this error is of no use, though no single op is to blame."""
_PERSISTING = 0.5
_MOST_OPS_SHOWN = 12
_LEAST_SPREAD = 0.01
_CHANNELS_TRIED, _ELEMENTS_TRIED = 64, 4096


@dataclass
class Place:
    """Where the runs part."""

    a: Sequence[Tensor]
    b: Sequence[Tensor]
    """On each side, the first ops whose values the other side lacks."""
    seen_at: Pair
    """The first pair that shows it."""
    weights: list[Pair] = field(default_factory=list)
    """Those that go in here, and differ."""
    is_gradual: bool = False
    surplus: Sequence[Tensor] = ()
    """The layers on the way to `seen_at` that only one side has."""
    lacking: str = ""
    """The side, A or B, that leaves out the other's op. It shows the op that it goes on to."""

    @property
    def _is_only_in_b(self) -> bool:
        return self.lacking == "A" or self.a[0].op == "identity"

    @property
    def name(self) -> str:
        """Of the module, or else of the node."""
        return self.module or (self.b if self._is_only_in_b else self.a)[0].record.node_name

    @property
    def module(self) -> str:
        scopes = [list(enclosing(each.scope)) for each in self.surplus]
        if shared := [x for x in (scopes or [[]])[0] if all(x in each for each in scopes)]:
            return dotted(shared[0])
        sides = (self.b, self.a) if self.b[0].converts or self._is_only_in_b else (self.a, self.b)
        return next((each.module for side in sides for each in side if each.module), "")


class Divergence:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self.recovered: list[Pair] = []
        self._detours = set_expected_errors(pairing)
        self._drop_chance_pairs()
        made = [x for x in pairing.in_order() if (x.a.op and x.b.op) or x.a.is_result]
        jump = next((each for each in made if is_a_jump(each)), None)
        worst = max(pairing.results, key=lambda each: each.error, default=None)
        self.place = self._place_before(jump) if jump else None
        if self.place is None and worst and worst.a.holds_floats and worst.error > _WRONG:
            steepest = max(made, key=lambda each: each.error - self._error_before(each))
            self.place = Place([steepest.a], [steepest.b], worst, is_gradual=True)

    def _goes_on(self, tensor: Tensor) -> bool:
        """Whether the error of its pair shows in one of the next pairs on its side."""
        pairs = self._pairing.pairs
        reached = reachable(tensor.users, lambda each: () if each in pairs else each.users)
        error = pairs[tensor].error
        least = (error if math.isinf(error) else min(error, 1)) * _PERSISTING
        following = (pairs[each] for each in reached if each in pairs)
        return any(x.error > min(least, MARGIN * _PERSISTING * x.expected) for x in following)

    def _drop_chance_pairs(self) -> None:
        """Two graphs may reach one result by ways that pass near each other.

        A true difference goes on into the next pair, in both graphs. One that does not was no
        pair, or else it was an overflow that the next op does not mind, as tanh does not.
        """
        for pair in reversed(self._pairing.in_order()):
            overflows = math.isinf(pair.error) and bool(pair.a.op) and not pair.a.is_result
            is_doubtful = is_a_jump(pair) and (overflows or not pair.is_certain)
            if is_doubtful and not (self._goes_on(pair.a) and self._goes_on(pair.b)):
                self._pairing.remove(pair)
                if overflows:
                    self.recovered.insert(0, pair)

    def _error_before(self, pair: Pair) -> float:
        pairs = self._pairing.pairs
        before = (x for each in self._unpaired_before(pair.a) for x in each.inputs if x in pairs)
        return max((pairs[each].error for each in before), default=0.0)

    def _unpaired_before(self, tensor: Tensor) -> list[Tensor]:
        """The tensor and the unpaired ones that lead to it, in the order of execution."""
        found = reachable([tensor], lambda each: self._pairing.free(each.inputs))
        return sorted(found, key=lambda each: each.record.order)

    def _surplus_before(self, tensor: Tensor) -> list[Tensor]:
        way = self._unpaired_before(tensor) if tensor in self._detours else []
        return [x for x in way if x.is_a_layer and _kernel_of(x) not in self._pairing.pairs]

    def _place_before(self, jump: Pair) -> Place:
        pairs = self._pairing.pairs
        # An unpaired op that also feeds a pair that agrees is innocent.
        sound = [x for x, pair in pairs.items() if x.op and not is_a_jump(pair)]
        vouched = reachable(sound, lambda each: self._pairing.free(each.inputs))
        a, b = (
            _first_ops([x for x in self._unpaired_before(end) if x not in vouched], end)
            for end in (jump.a, jump.b)
        )
        if b[0].converts and (source := pairs.get(b[0].inputs[0])):
            a, b = [source.a], b[:1]
        elif a[0].converts and (source := pairs.get(a[0].inputs[0])):
            a, b = a[:1], [source.b]
        ours, theirs = map(self._surplus_before, (jump.a, jump.b))
        if omission := self._omission(ours[:1] or a, theirs[:1] or b, jump):
            return replace(omission, surplus=ours or theirs)
        if ours or theirs:
            return Place(ours[:1] or a, theirs[:1] or b, jump, surplus=ours or theirs)
        if views := wrong_views(a[0], b[0], self._pairing):
            return Place(views[:1], views[1:], jump)
        counterparts = [each for each in b if each.count == a[-1].count]
        seen_at = jump
        if counterparts and len(self._pairing.free([a[-1], counterparts[-1]])) == 2:
            seen_at = self._pairing.add(Pair.of(a[-1], counterparts[-1]))
            set_expected_errors(self._pairing)
        return Place(a, b, seen_at if is_a_jump(seen_at) else jump, self._weights_that_differ(a, b))

    def _omission(self, a: Sequence[Tensor], b: Sequence[Tensor], jump: Pair) -> Place | None:
        for count in range(1, max(len(a), len(b)) + 1):
            if are_left_out(a[:count], b[0], self._pairing):
                identity = identity_before(b[0])
                return Place(a[:count], [identity or b[0]], jump, lacking="" if identity else "B")
            if are_left_out(b[:count], a[0], self._pairing):
                identity = identity_before(a[0])
                return Place([identity or a[0]], b[:count], jump, lacking="" if identity else "A")
        return None

    def _weights_that_differ(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> list[Pair]:
        pairing = self._pairing
        left, right = ([x for each in side for x in each.inputs if x.is_static] for side in (a, b))
        for tensor in pairing.free(left):
            others = [each for each in pairing.free(right) if each.count == tensor.count]
            others = [each for each in others if each.holds_floats == tensor.holds_floats]
            if others and tensor not in pairing.pairs:
                named = (each for each in others if is_named_alike(each, tensor))
                pairing.add(_closest_layout(tensor, next(named, others[0])))
        set_expected_errors(pairing)
        found = dict.fromkeys(pairing.pairs[each] for each in left if each in pairing.pairs)
        return [x for x in found if self.differs(x) and not (x.a.op and x.b.op)]

    def differs(self, weights: Pair) -> bool:
        return is_a_jump(weights) and not _is_folded(weights, self._pairing)


def _kernel_of(layer: Tensor) -> Tensor:
    return max((each for each in layer.inputs if each.is_static), key=lambda each: each.count)


def _first_ops(unpaired: Sequence[Tensor], end: Tensor) -> list[Tensor]:
    """The ops to show: the first that depends on a feed, and those after it in its module."""
    ops = [each for each in unpaired if each.op and not each.is_static] or [end]
    chain = ops[:1]
    for each in ops[1:]:
        is_apart = each.module != chain[0].module or len(chain) == _MOST_OPS_SHOWN
        if is_apart and not (each is end and len(ops) == len(chain) + 1 and not each.module):
            break
        chain.append(each)
    # With no module to say where the part ends, the first op stands alone unless the end is near.
    return chain if chain[0].module or chain[-1] is end else chain[:1]


def _closest_layout(a: Tensor, b: Tensor) -> Pair:
    pairs = (Pair(Layout(a, x), Layout(b, y)) for x in a.layouts for y in b.layouts)
    return min(pairs, key=lambda each: each.error)


def _is_folded(pair: Pair, pairing: Pairing) -> bool:
    """Whether weights differ only since a converter has folded a batch norm into them.

    A kernel is then scaled channel by channel, and the norm's vectors become its bias.
    """
    if _is_a_kernel(pair):
        return _is_scaled_by_channel(pair)
    users = (*pair.a.users, *pair.b.users)
    if len({"normalizes" in each.settings for each in users}) > 1:
        return True
    beside = (pairing.pairs.get(x) for user in users for x in user.inputs if x.is_static)
    return any(each and _is_a_kernel(each) and _is_scaled_by_channel(each) for each in beside)


def _is_a_kernel(pair: Pair) -> bool:
    is_floats = pair.a.holds_floats and not (pair.a.is_quantized or pair.b.is_quantized)
    return is_floats and sum(size > 1 for size in pair.left.record.shape or ()) > 1


def _is_scaled_by_channel(pair: Pair) -> bool:
    """Whether the kernels differ by a factor for each channel. One factor for all is a bug."""
    x, y = pair.left.value(), pair.right.value()
    if x.size != y.size:
        return False
    rows, columns = (x.shape[0], -1), (-1, x.shape[-1])
    by_row = x.reshape(rows), y.reshape(rows)
    by_column = x.reshape(columns).T, y.reshape(columns).T
    for layouts in (by_row, by_column):
        ours, theirs = (widened(each[:_CHANNELS_TRIED, :_ELEMENTS_TRIED]) for each in layouts)
        factors = _factors(ours, theirs)
        if relative_error(theirs, ours * factors) <= MARGIN * pair.expected:
            return bool(factors.std() > _LEAST_SPREAD * np.abs(factors).mean())
    return False


@np.errstate(all="ignore")
def _factors(x: Array, y: Array) -> Array:
    products, squares = (np.einsum("ij,ij->i", x, each, dtype=float) for each in (y, x))
    return np.asarray(np.nan_to_num(products / squares)[:, None])
