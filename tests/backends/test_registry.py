import functools

import pytest
import tensorflow as tf
import torch

import graphdbg
from graphdbg.backends.registry import adapter_for


class Callable:
    def __call__(self):
        pass


@tf.function
def traced(x):
    return x


@pytest.mark.parametrize(
    "target",
    [
        lambda: None,
        Callable(),
        Callable().__call__,
        functools.partial(Callable()),
        torch.nn.ReLU(),
        torch.nn.ReLU().forward,
        torch.log,
    ],
)
def test_plain_callables_are_pytorch_steps(target):
    assert adapter_for(target).title == "PyTorch"


@pytest.mark.parametrize(
    "make",
    [
        lambda: traced,
        lambda: traced.get_concrete_function(1.0),
        lambda: functools.partial(traced, 1.0),
        lambda: tf.keras.Sequential(),
        lambda: tf.keras.Sequential().predict,
        lambda: lambda x: tf.sqrt(x),
        lambda: lambda x: traced(x),
    ],
)
def test_tensorflows_own_are_not_taken_for_pytorch_steps(make):
    assert adapter_for(make()).title == "TensorFlow"


@pytest.mark.parametrize("make", [lambda: tf.compat.v1.Session().run, lambda: 3])
def test_what_cannot_be_watched_is_refused_although_torch_is_imported(make):
    with pytest.raises(TypeError, match=r"cannot debug .* Give it a TensorFlow Session"):
        graphdbg.guard(make())
