"""The words of a cause, on the real frameworks."""

import numpy as np
import pytest
import torch

import graphdbg
from tests.backends.onnx.models import FLOAT, node, session


def details(call):
    with pytest.raises(graphdbg.NumericsError) as raised:
        call()
    return raised.value.details


@torch.library.custom_op("mine::log", mutates_args=())
def own_log(x: torch.Tensor) -> torch.Tensor:
    return x / 0


def test_an_op_of_another_namespace_is_not_taken_for_its_namesake():
    cause = details(lambda: graphdbg.guard(lambda x: own_log(x))(-torch.ones(1)))["cause"]
    assert cause.startswith("log made an infinity from finite inputs")


def test_exp2_is_followed_element_by_element():
    found = details(lambda: graphdbg.guard(lambda x: x.exp2())(torch.tensor([1.0, 200])))
    assert found["cause"].startswith("overflow") and found["inputs"][0]["value"] == 200


@pytest.mark.parametrize("text", ["NaN", "-INF"])
def test_a_cast_from_text_does_not_overflow(tf, text):
    words = np.array([text], object)
    cast = session([node("Cast", "x", "y", to=FLOAT)], [("x", 8)])
    fed = tf.placeholder(tf.string)
    for call in (
        lambda: graphdbg.guard(cast).run(None, {"x": words}),
        lambda: graphdbg.guard(tf.Session()).run(tf.string_to_number(fed), {fed: words}),
    ):
        assert details(call)["cause"].startswith(f"the text reads as {text.lower()}")


def test_an_op_that_was_given_a_nan_is_not_said_to_have_turned_an_infinity_into_one():
    def step(x):
        return torch.special.bessel_y0(x.sqrt() - 2)

    found = details(lambda: graphdbg.guard(step)(torch.tensor([-1.0, 1.0])))
    causes = [each["cause"] for each in (found, *found["other_origins"])]
    assert [cause.partition(":")[0] for cause in causes] == [
        "square root of a negative number",
        "special_bessel_y0 made NaN in elements that its input's NaN does not reach",
    ]


def test_a_mask_is_not_blamed_for_the_nan_of_an_ignored_origin():
    def step(x):
        return (x.sqrt() + torch.tensor([0, -torch.inf])).softmax(0).sum()

    assert graphdbg.guard(step, ignore=["sqrt"])(torch.tensor([-1.0, 1.0])).isnan()


def test_a_bias_is_matched_to_its_channel(tf):
    x, bias = tf.placeholder(tf.float32, [1, 2, 1, 2]), tf.constant([0, 3e38])
    y = tf.nn.bias_add(x, bias, "NCHW")
    found = details(lambda: graphdbg.guard(tf.Session()).run(y, {x: [[[[0, 0]], [[3e38, 0]]]]}))
    assert [each["index"] for each in found["inputs"]] == [(0, 1, 0, 0), (1,)]
