"""A module whose passes are Triton kernels. Triton needs their source in a file."""

import torch
import triton
from triton import language as tl


@triton.jit
def _root(source, target, shift, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    tl.store(target + places, tl.sqrt(tl.load(source + places) + shift))


def root(x, shift):
    result = torch.empty_like(x)
    _root[(1,)](x, result, float(shift), x.numel())  # origin
    return result


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context, x, shifts):
        context.shift = shifts[1]
        return root(x, shifts[0])

    @staticmethod
    def backward(context, gradient):
        return root(gradient.contiguous(), context.shift), None


class Root(torch.nn.Module):
    def forward(self, x):
        return _Function.apply(x, self.shifts)
