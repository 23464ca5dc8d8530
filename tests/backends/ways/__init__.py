"""Each way of running a program, so that a contract test writes its program only once.

A program is a function `(ops, x, weights)`, where `ops` is the way itself. It offers `log`, `sqrt`,
`tanh`, `sum`, `argmax`, `to_integer`, `is_positive` (as floats), `take` and `noise`, and its
tensors have the arithmetic operators.
"""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import graphdbg

WEIGHTS = (0.25, 0.5)
RATE = 1e-3
SCALE = 1024.0
_MODULES = {
    "mini": "on_sessions.Mini",
    "tensorflow": "on_sessions.TensorFlow",
    "tf.function": "on_tensorflow.Function",
    "eager": "on_tensorflow.Eager",
    "torch": "on_torch.Torch",
    "jax": "on_jax.Jitted",
    "plain jax": "on_jax.Plain",
    "onnx": "on_onnx.Onnx",
}
ALL = list(_MODULES)
TRAINING = [each for each in ALL if each != "onnx"]
WITH_OPTIMIZER_LIBRARIES = [each for each in TRAINING if each != "mini"]
"""Those on which a program can clip, skip or scale its updates."""
IN_PYTHON = ["eager", "torch", "plain jax"]
"""Those on which the program's own code runs at each call."""


@dataclass
class Job:
    target: Any
    """What to give to `guard`."""
    call: Any
    """Takes the target or its stand-in, and x. Gives the result, or the loss."""
    read_weights: Any = None

    def __call__(self, x):
        return self.call(self.target, x)

    def under(self, observe, **options):
        return Job(observe(self.target, **options), self.call, self.read_weights)

    def guarded(self, **options):
        return self.under(graphdbg.guard, **options)


class Way:
    """`policy` says what a training step does with its gradient: `plain`, `clip` by its norm,
    `skip` the update if it is not finite, `zero` its NaNs, or `scale` the loss from SCALE on."""

    trains = True
    needs_a_target = False
    """A guard of the whole process does not see its calls."""

    def inference(self, program, weights=WEIGHTS) -> Job:
        raise NotImplementedError

    def training(self, loss_of, policy="plain", weights=WEIGHTS) -> Job:
        raise NotImplementedError

    def unrepeatable(self) -> Job:
        """A job that gives a NaN for x = [0, 0], though a replay of it does not."""
        raise NotImplementedError

    def loose(self, function, prepare):
        """For the ways IN_PYTHON: a function of tensors, which is called as it is."""
        return prepare(Job(function, lambda target, x: target(x)))

    def tensor(self, x):
        """As a program would hold it between calls."""
        return np.asarray(x, np.float32)

    def to_array(self, result):
        return np.asarray(result)


def way_named(name):
    module, _, attribute = _MODULES[name].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)()


def on(names):
    """Runs a test once for each of these ways, which it gets as `way`."""
    return pytest.mark.parametrize("way", names, indirect=True)


def origin_of(error):
    """The op that a NumericsError blames, in graphdbg's own terms."""
    run = graphdbg.open_dump(error.dump_path).latest
    return run.graph.meaning(error.details["origin"]["node"]).op.name
