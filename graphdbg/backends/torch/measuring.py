"""Measures tensors on their own device, in few launches and with one wait."""

import math
from collections.abc import Container, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import private
from graphdbg.backends.torch.tensors import (
    float_parts,
    in_few_launches,
    is_usual,
    launch_group,
    synchronize,
)
from graphdbg.model.values import NonFinite, Summary

_Tensor = torch.Tensor
_READ_AS_THEY_ARE = (torch.float32, torch.bfloat16, torch.float16)
_PIECE = 1 << 19  # elements; a piece stays in the cache for all the passes over it
_PIECE_ON_A_DEVICE = 1 << 23  # each piece costs a few waits
MODERATE = 1e15
_MOST_JOINED = 1 << 15  # elements; copying them costs less than an op for each
_TINY = 16  # elements; Python adds them sooner than an op starts
_SMALL = 4096  # elements; the call costs more than the reading


def probe(tensor: Any) -> Any:
    """A scalar on the tensor's device that is not finite if the tensor is not.

    Large finite values can overflow it, so only a finite answer is final.
    """
    if tensor.dtype is torch.float32:
        return tensor.sum()
    tensor = _checkable(tensor)
    return tensor.sum(dtype=torch.float32 if tensor.dtype is torch.float16 else None)


def magnitudes(tensors: Sequence[Any], with_infinities: bool = True) -> list[Any]:
    """For each a scalar that is NaN just if it holds one, and otherwise shows its infinities."""
    on_the_cpu = _magnitude if with_infinities else torch.Tensor.max
    on_a_device = partial(private.norms, order=math.inf)
    return in_few_launches(list(map(_checkable, tensors)), on_the_cpu, on_a_device)


def _magnitude(tensor: Any) -> Any:
    low, high = torch.aminmax(tensor)
    return torch.maximum(-low, high)


def read(scalars: Sequence[Any]) -> list[float]:
    """With one wait for each device."""
    numbers = [0.0] * len(scalars)
    queued: dict[Any, list[int]] = {}
    for place, scalar in enumerate(scalars):
        if scalar.is_cpu:
            numbers[place] = scalar.item()
        else:
            queued.setdefault(scalar.device, []).append(place)
    for places in queued.values():
        places.sort(key=lambda place: id(scalars[place].dtype))
        values = stacked([scalars[place] for place in places]).tolist()
        for place, number in zip(places, values, strict=True):
            numbers[place] = number
    return numbers


def stacked(scalars: Sequence[Any]) -> Any:
    """With a launch for each run of one dtype. On a mixture, CUDA takes one for each scalar."""
    runs = [torch.stack(list(each)) for _, each in groupby(scalars, attrgetter("dtype"))]
    return torch.cat(runs) if len(runs) > 1 else runs[0]


def _sizes(tensors: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """A probe of each, and the power that makes a sum of squares of it, or 0 if none does.

    A single real element is its own probe.
    """
    found: list[Any] = [None] * len(tensors)
    groups: dict[Any, list[int]] = {}
    powers = [2] * len(tensors)
    for place, tensor in enumerate(tensors):
        size, dtype = tensor.numel(), tensor.dtype
        if size == 1:
            found[place] = tensor.view(()) if dtype in _READ_AS_THEY_ARE else probe(tensor)
        elif not tensor.is_cpu or (size <= _SMALL and dtype is torch.float32):
            groups.setdefault(launch_group(tensor), []).append(place)
        elif dtype is torch.float32 and tensor.is_contiguous():
            flat = tensor.view(-1)
            found[place], powers[place] = flat.dot(flat), 1
        else:
            found[place], powers[place] = probe(tensor), 0
    for places in groups.values():  # a launch for each tensor would cost more than the reading
        norms = private.norms([_checkable(tensors[place]) for place in places])
        for place, norm in zip(places, norms, strict=True):
            found[place] = norm
    return found, powers


def probes_of(tensors: Sequence[Any]) -> list[Any]:
    """As `probe` gives, in few launches."""
    return _sizes([part for each in tensors for part in float_parts(each)])[0]


class Measurement(NamedTuple):
    numbers: list[float | None]
    """The value of each tensor that is one real float."""
    bad: list[int]
    """The places of those that are not finite."""
    are_moderate: bool
    """Whether the square of every element is sure to be far from overflowing float32."""
    squares: list[float]
    """The sum of each tensor's squares; NaN where that was not found on the way."""


def measure(tensors: Sequence[Any], masks: Container[int] = ()) -> Measurement:
    """At the places in `masks` infinities are expected, and only a NaN is bad."""
    with private.Quiet():
        parts = [(k, part) for k, each in enumerate(tensors) for part in float_parts(each)]
        probes, powers = _sizes([part for _, part in parts])
        are_moderate, squares = all(powers), [0.0] * len(tensors)
        numbers: list[float | None] = [None] * len(tensors)
        bad: dict[int, None] = {}
        for (place, part), number, power in zip(parts, read(probes), powers, strict=True):
            squares[place] += number * number if power == 2 else number if power else math.nan
            if part.numel() == 1 and not part.is_complex():
                numbers[place] = number
            if not abs(number) < MODERATE:
                are_moderate = False
                is_expected = math.isinf(number) and place in masks
                if not (math.isfinite(number) or is_expected or _is_finite(part)):
                    bad[place] = None
        return Measurement(numbers, list(bad), are_moderate, squares)


def sum_of_squares(tensors: Sequence[Any]) -> float:
    """Inside `Quiet`, in few ops. NaN unless there are some, and each `is_usual`."""
    if not (tensors and all(map(is_usual, tensors))):
        return math.nan
    if sum(map(_Tensor.numel, tensors)) <= _MOST_JOINED:
        tensors = [private.flattened(tensors)]
    return sum([x.dot(x).item() for x in map(_Tensor.flatten, tensors)])


def are_finite(tensors: Sequence[Any]) -> bool:
    """Inside `Quiet`. For a few small tensors it takes a fraction of the time of `measure`."""
    others = []
    for each in tensors:
        if each.dtype is not torch.int64 and not (is_usual(each) and math.isfinite(_total(each))):
            others.append(each)
    return not (others and measure(others).bad)


def _total(tensor: Any) -> Any:
    if (size := tensor.numel()) == 1:
        return tensor.item()
    if size > _TINY or (rank := tensor.ndim) > 2:
        return tensor.sum().item()
    return sum(tensor.tolist() if rank == 1 else map(sum, tensor.tolist()))


def squares_of(tensors: Sequence[Any]) -> list[float]:
    """The sum of the squares of each, whatever its dtype and layout."""
    squares = measure(tensors).squares
    for k in (k for k, each in enumerate(squares) if math.isnan(each)):
        parts = (x.float() if x.element_size() < 4 else x for x in float_parts(tensors[k]))
        norms = (torch.linalg.vector_norm(each).item() for each in parts)
        squares[k] = sum(each * each for each in norms)
    return squares


def _is_finite(tensor: Any) -> bool:
    """Another stream, or a copy that does not block, may not have filled it at the first look."""
    synchronize(tensor.device)
    return math.isfinite(_magnitude(_checkable(tensor)).item())


def _checkable(tensor: Any) -> Any:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 else tensor  # float8 has few kernels


def count_faults(tensor: Any) -> NonFinite:
    """Of a readable tensor that is not finite."""
    with private.Quiet():
        values = tensor.float() if tensor.element_size() == 1 else tensor
        nan = int(torch.count_nonzero(values != values))
        if nan == values.numel():
            return NonFinite(nan, 0, 0, 0)
        bad = ~values.isfinite()
        infinite = values[bad & ~values.isnan()]
        negative = int(((infinite.real if infinite.is_complex() else infinite) < 0).sum())
        first = int(bad.reshape(-1).view(torch.uint8).argmax())
        return NonFinite(nan, negative, infinite.numel() - negative, first)


def faults_in(tensors: Sequence[Any]) -> list[NonFinite]:
    """Of those that are not finite."""
    parts = [part for each in tensors for part in float_parts(each)]
    return [count_faults(parts[place]) for place in measure(parts).bad]


def summarize(tensor: Any, faults: NonFinite | None) -> Summary:
    """Like `model.values.summarize`, on the tensor's own device and with no copy of it."""
    count = negative = nonzero = 0
    low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
    if faults and faults.total == tensor.numel():
        return Summary(0, 0, 0, None, None, None, None)
    with private.Quiet():
        by_stride = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
        flat = tensor.permute(by_stride).reshape(-1)
        for piece in flat.split(_PIECE if tensor.is_cpu else _PIECE_ON_A_DEVICE):
            piece = piece.abs() if piece.is_complex() else piece
            piece = piece if piece.dtype is torch.float64 else piece.float()
            piece = piece[piece.isfinite()] if faults else piece
            if not (size := piece.numel()):
                continue
            least, most = (each.item() for each in torch.aminmax(piece))
            if max(-least, most) > 1e15:  # its squares would overflow
                piece = piece.cpu().double()  # MPS has no float64
            signs = piece.sign()
            piece_mean, balance = piece.mean().item(), round(signs.sum().item())
            piece_nonzero = round(torch.dot(signs, signs).item())
            centred = torch.sub(piece, piece_mean, out=signs)
            gap = piece_mean - mean
            squares += torch.dot(centred, centred).item() + gap * gap * count * size / (
                count + size
            )
            count, nonzero = count + size, nonzero + piece_nonzero
            negative += (piece_nonzero - balance) // 2
            low, high, mean = min(low, least), max(high, most), mean + gap * size / count
    if not count:
        return Summary(0, 0, 0, None, None, None, None)
    deviation = math.sqrt(squares / count)
    return Summary(negative, count - nonzero, nonzero - negative, low, high, mean, deviation)
