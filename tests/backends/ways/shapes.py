"""Healthy programs of the shapes that a guard's bookkeeping could grow on.

Each takes a way, a function that prepares a job, and the number of elements in its large tensors.
It gives a function that makes one step. benchmarks/memory.py runs them too.
"""

import contextlib
import itertools

import numpy as np


def _squashed(ops, x, weights):
    return ops.sum(ops.tanh(x * weights))


def training(way, prepare, size):
    job = prepare(way.training(_squashed, weights=np.ones(size)))
    return lambda: float(job(np.ones(size, np.float32)))


def evaluation_only(way, prepare, size):
    """After a little training, and on PyTorch without `no_grad`."""
    if way.trains:
        step = training(way, prepare, 2)
        step(), step()
    job = prepare(way.inference(_squashed, np.ones(size)))
    return lambda: way.to_array(job(np.ones(size, np.float32))).item()


def own_updates(way, prepare, size):
    """Each result is the next input, as in a solver."""
    job = prepare(way.inference(lambda ops, x, weights: ops.tanh(x + weights), np.ones(size)))
    state = [np.ones(size, np.float32)]

    def step():
        state[0] = job(state[0])

    return step


def no_step_at_all(way, prepare, size):
    """Ops outside any module or function, with no gradient and no optimizer."""
    state = [way.tensor(np.ones(size))]
    update = way.loose(lambda x: way.tanh(x * 0.5 + 1.0), prepare)

    def step():
        state[0] = update(state[0])

    return step


def changing_shapes(way, prepare, size):
    def loss_of(ops, x, weights):
        return _squashed(ops, ops.sum(x), weights)

    job = prepare((way.training if way.trains else way.inference)(loss_of, weights=np.ones(size)))
    lengths = itertools.cycle(range(1, 17))
    return lambda: way.to_array(job(np.ones(next(lengths), np.float32))).item()


def caught_errors(way, prepare, size):
    """Every other batch has the wrong size, which shows only after large tensors were made."""

    def loss_of(ops, x, weights):
        return ops.sum(ops.tanh(x) * ops.tanh(weights))

    job = prepare((way.training if way.trains else way.inference)(loss_of, weights=np.ones(size)))

    def step():
        with contextlib.suppress(Exception):
            job(np.ones(size + 1, np.float32))
        job(np.ones(size, np.float32))

    return step


SHAPES = {
    each.__name__: each
    for each in (evaluation_only, own_updates, no_step_at_all, changing_shapes, caught_errors)
}
