"""A mask that guard has accepted hides no later fault."""

import importlib

import pytest
import torch

import graphdbg

INF = float("inf")
FIXED = torch.tensor([False, True, False])


def is_caught(step, *batches):
    guarded = graphdbg.guard(step)
    for batch in batches[:-1]:
        guarded(torch.tensor(batch))
    with pytest.raises(graphdbg.NumericsError, match="log of zero"):
        guarded(torch.tensor(batches[-1]))
    return True


@pytest.mark.parametrize("later", [[1.0, 0, 1], [1.0, 0, 0], [1.0, 9, 0]])
def test_a_fault_in_the_place_of_a_mask_that_depends_on_the_batch(later):
    assert is_caught(lambda x: x.log().masked_fill(x > 5, -INF), [1.0, 9, 9], later)


def test_a_fault_beside_a_fixed_mask_or_in_another_tensor():
    def step(x):
        return x[..., :3].log().masked_fill(FIXED, -INF), x[..., 3:].log()

    assert is_caught(step, [1.0, 1, 1, 1], [1.0, 1, 0, 1])
    assert is_caught(step, [1.0, 1, 1, 1], [1.0, 1, 1, 0])
    assert is_caught(step, [[1.0, 1, 1, 1]] * 2, [[1.0, 1, 0, 1]])


class Masked(torch.nn.Module):
    def __init__(self, mask_for):
        super().__init__()
        self.mask_for = mask_for

    def forward(self, x):
        return x.exp().masked_fill(self.mask_for(x), -INF)


@pytest.mark.parametrize(("mask_for", "calls"), [(lambda x: FIXED, 7), (lambda x: x > 0, 12)])
def test_only_a_mask_that_varies_is_replayed_each_time_and_that_is_said(mask_for, calls, capsys):
    seen = []
    guarded = graphdbg.guard(Masked(lambda x: seen.append(x) or mask_for(x)))
    for k in range(6):
        guarded(torch.tensor([-1.0, k + 1, -2]))
    assert len(seen) == calls
    assert capsys.readouterr().err.count("ignore=['result']") == (calls == 12)


@pytest.mark.parametrize("library", ["tensorflow", "jax"])
def test_a_mask_of_one_function_excuses_no_other(library):
    framework = importlib.import_module(library)
    traced, constant = (
        (framework.jit, framework.numpy.float32)
        if library == "jax"
        else (framework.function, framework.constant)
    )
    masked, divided = traced(lambda x: x + INF), traced(lambda x: 1 / x)
    with pytest.raises(graphdbg.NumericsError, match="division by zero"), graphdbg.guard():
        masked(constant(0.0))
        divided(constant(0.0))


def test_an_unnamed_variable_cannot_be_ignored_since_others_have_its_name():
    import tensorflow as tf

    with pytest.raises(ValueError, match="give it a name"):
        graphdbg.guard(tf.function(lambda: 1), ignore=[tf.Variable(0.0)])
