"""The words of a cause, on the real frameworks."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import graphdbg
from tests.analysis.nan.support import NAN, fault
from tests.backends.onnx.models import FLOAT, INT, node, session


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


def cause(step, *values):
    return fault(step, *values).details["cause"]


@pytest.mark.parametrize(
    "loss",
    [
        functional.cross_entropy,
        lambda x, y: functional.cross_entropy(x, y, reduction="sum") / (y != -100).sum(),
        lambda x, y: functional.cross_entropy(x, y, reduction="none").sum() / (y >= 0).sum(),
        lambda x, y: functional.cross_entropy(x.view(2, 2, 1, 1), y.view(2, 1, 1)),
        torch.inference_mode()(functional.cross_entropy),
    ],
)
def test_every_label_is_ignored(loss):
    assert "every label is ignored (-100)" in cause(loss, torch.ones(2, 2), [-100, -100])


def test_every_label_is_ignored_on_onnx():
    loss = node("SoftmaxCrossEntropyLoss", "x labels", "y", ignore_index=-1)
    model = graphdbg.guard(session([loss], ["x", ("labels", INT)]))
    feeds = {"x": np.ones((2, 2), "f"), "labels": np.array([-1, -1])}
    assert "every label is ignored (-1)" in details(lambda: model.run(None, feeds))["cause"]


@pytest.mark.parametrize("labels", [[[1, 2], [1, 1]], [1, 2, 1, 1]])
def test_a_ctc_target_that_cannot_be_aligned(labels):
    text = cause(
        lambda x, y: functional.ctc_loss(x, y, [2, 2], [2, 2]), torch.ones(2, 2, 3), labels
    )
    assert "target of sample 1 cannot be aligned" in text and "need 3 frames" in text


def test_a_ctc_target_on_tensorflow(tf):
    labels = tf.SparseTensor([[0, 0], [0, 1]], [1, 1], [1, 2])
    loss = tf.nn.ctc_loss(labels, tf.ones([2, 1, 3]), [2])
    with pytest.raises(Exception) as caught:
        graphdbg.guard(tf.Session()).run(loss)
    told = [str(caught.value), *getattr(caught.value, "__notes__", ())]
    assert "target of sample 0 cannot be aligned" in " ".join(told)


@pytest.mark.parametrize("is_training", [True, False])
def test_a_fully_masked_attention_row(is_training):
    attention = torch.nn.MultiheadAttention(4, 2, batch_first=True).train(is_training)

    @torch.set_grad_enabled(is_training)
    def step(x, padding):
        return attention(x, x, x, key_padding_mask=padding)[0]

    assert "fully masked row" in cause(step, torch.ones(2, 2, 4), [[False, True], [True, True]])


@pytest.mark.parametrize(
    "decompose", [lambda m: torch.linalg.svd(m).U, lambda m: torch.linalg.eigh(m)[1]]
)
def test_repeated_singular_values(decompose):
    matrix = torch.eye(3, requires_grad=True)
    found = fault(lambda: decompose(matrix).sum().backward()).details
    assert "repeated singular values" in found["cause"] and not found["other_origins"]


@pytest.mark.filterwarnings("ignore:std")
def test_the_deviation_of_one_sample():
    assert "the deviation of one sample" in cause(lambda x: x / x.std(0), [[1.0, 2]])


def test_uninitialised_memory():
    leftovers = np.array([0, 21845, 0x7FC00000, 0, 33, 0x55C3A2F0], np.uint32).view(np.float32)
    layer = torch.nn.Linear(6, 1)
    layer.weight.data = torch.from_numpy(leftovers)[None]
    assert "uninitialised memory" in cause(layer, torch.ones(6))
    layer.weight.data = torch.tensor([[0, 0.5, NAN, 0, -1, 2]])
    assert "uninitialised" not in cause(layer, torch.ones(6))


def test_an_overflow_by_a_tiny_divisor_is_put_down_to_the_divisor():
    assert "divisor away from zero" in fault(torch.div, 2.0, 1e-44).details["remedy"]
    assert "scale the inputs down" in fault(torch.div, 3e38, 0.5).details["remedy"]
