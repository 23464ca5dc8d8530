"""The story before the origin, on the real frameworks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import graphdbg
from tests.analysis.nan.support import INF, code, fault, raised, trained
from tests.backends.onnx.models import feed, node, session
from tests.support import started


def story(error):
    links = error.details["because"]
    assert len(links) <= 3 and all(each["what"] in error.report for each in links)
    return " | ".join(each["what"] for each in links)


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def masked_mean(x, labels):
    mask = (labels > 0).float()
    return (x * mask).sum(1) / mask.sum(1)


STORIES = {
    "saturated to exactly 1 in float32: its input is 30": (
        lambda x: (1 - x.sigmoid()).view(2, 1).t().log(),
        [0.0, 30],
    ),
    "saturated to exactly 0": (lambda x: x.sigmoid().log(), [0.0, -200]),
    "tanh saturated to exactly -1": (lambda x: x.tanh().atanh(), [0.0, -20]),
    "tanh saturated to exactly 1": (lambda x: (1 - x.tanh().pow(2)).log(), [0.0, 20]),
    "sigmoid saturated": (lambda x: (-x.sigmoid()).log1p(), [0.0, 20]),
    "its logit is 180 below the largest": (lambda x: x.softmax(0)[[1]].log(), [90.0, -90]),
    "its logit is 40 above the next": (lambda x: (1 - x.softmax(0)).log(), [40.0, 0]),
    "underflowed to 0 in float32: its input is -110": (
        lambda x: x.exp() / x.exp().sum(),
        [-110.0, -120],
    ),
    "underflowed to 0 in float16: it was given 1e-09": (lambda x: 1 / x.half(), [1.0, 1e-9]),
    "underflowed to 0 in float32: it was given 1e-30 and 1e-30": (
        lambda x: (x * x).log(),
        [1.0, 1e-30],
    ),
    "by cancellation: its terms are as large as 1e+08": (
        lambda x: (x[0].square() - x[0] * x[1] + 1).sqrt(),
        [10000.0, 10000.001],
    ),
    "is 0 by cancellation": (lambda x: 1 / (x.max() - x.min()), [3.0, 3]),
    "is negative at [1]: 0.25 - 0.5": (lambda x: (x.abs() - 0.5).sqrt(), [1.0, 0.25]),
    "1e-08 is rounded away in float16": (lambda x: (x + 1e-8).log(), half(1, 0)),
    "1e-12 is rounded away in float16": (lambda x: functional.normalize(x, dim=0), half(0, 0)),
    "1e-08 is rounded away beside 1 in float32": (
        lambda x: (1 - x.sigmoid().clamp(1e-8, 1 - 1e-8)).log(),
        [0.0, 30],
    ),
    "rounded away beside 1": (lambda x: (1 + 1e-8 - x.sigmoid()).log(), [0.0, 30]),
    "rounded 0.99989998 to exactly 1 in float16": (lambda x: (1 - x.half()).log(), [0.9999]),
    "past 1 by rounding": (lambda x: (x * 3).acos(), [0.0, 0.33333337]),
    "clamped its input of -2 to 0": (lambda x: x.relu().log(), [1.0, -2]),
    "all 2 elements of its input are 3": (lambda x: x / x.std(), [3.0, 3]),
    "adds up an empty mask | gt is an empty mask: it is false in all 2 elements": (
        masked_mean,
        [[1.0, 2], [3, 4]],
        [[1, 0], [0, 0]],
    ),
    "is an empty mask: it is false in all 2": (lambda x: x[x > 5].mean(), [1.0, 2]),
    "lt is an empty mask": (lambda x: functional.mse_loss(x[x < 0], x[:0]), [1.0, 2]),
    "masks all 2 elements": (
        lambda x, hidden: x.masked_fill(hidden, -INF).softmax(-1),
        [[1.0, 2], [3, 4]],
        [[False, True], [True, True]],
    ),
    "its divisor is only 1e-30": (lambda x: (1 / x).square(), [1.0, 1e-30]),
    "x was fed": (lambda x: (x + 1).square(), [1.0, 1e30]),
}


@pytest.mark.parametrize("words", STORIES)
def test_the_link_states_what_the_values_show(words):
    assert words in story(fault(*STORIES[words]))


@pytest.mark.parametrize(
    "step",
    [lambda x: x.log(), lambda x: 1 / x.clone(), lambda x: (x @ -torch.ones(2, 2)).sqrt()],
)
def test_there_is_no_link_where_nothing_is_shown(step):
    assert story(fault(step, [1.0, 0])) == ""


def test_a_mask_that_leaves_only_an_underflow_is_not_called_empty():
    def step(x, legal):
        chances = x.softmax(-1) * legal
        return chances / chances.sum()

    told = story(fault(step, [200.0] + [0] * 99, [0.0] * 99 + [1]))
    assert "underflowed" in told and "mask" not in told


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Linear(2, 2, bias=False)
        nn.init.constant_(self.mlp.weight, 1)

    def forward(self, hidden):
        return hidden + self.mlp(hidden)


def test_growth_through_named_layers():
    model = nn.Sequential(*(Block() for _ in range(12))).half()
    error = raised(lambda: graphdbg.guard(model)(half([1, 1], [0, 0])))
    assert "through 2 to 9" in story(error) and "in 10.mlp (Linear)" in error.report


def test_growth_in_a_python_loop():
    def step(x):
        for _ in range(200):
            x = x * 3
        return x

    error = fault(step, [1.0, 0])
    assert "passes through this line" in story(error)
    assert code(error.details["because"][0]) == "x = x * 3"


def test_growth_over_the_iterations_of_a_graph_loop(tf, control_flow):
    x = tf.placeholder(tf.float32, [])
    _, y = tf.while_loop(lambda i, _: i < 100, lambda i, y: (i + 1, y * 3), [0, x])
    error = raised(lambda: graphdbg.guard(tf.Session()).run(y, {x: 1}))
    assert "over iterations 2 to 79" in story(error)


def test_a_weight_that_updates_blew_up_comes_with_the_trend():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    error = raised(lambda: trained(lambda: model(x).square().mean(), model.parameters(), 99, lr=9))
    assert "recent updates blew it up" in story(error)
    assert "Trend   gradient_norm " in error.report and "Trend   result " in error.report
    assert error.details["remedy"].startswith("lower the learning rate")


def test_a_normalization_overflows_by_its_input_and_not_by_its_scale():
    norm = nn.LayerNorm(768)
    nn.init.constant_(norm.weight, 1e8)
    assert story(fault(lambda x: norm(x * 1e15), torch.linspace(-1e12, 1e12, 768))).startswith(
        "mul turned an input of size"
    )


def test_on_a_session(engine):
    x = engine.placeholder(engine.float32, [2])
    chances = engine.nn.softmax(x * engine.Variable(2.0))
    guarded = graphdbg.guard(started(engine))
    error = raised(lambda: guarded.run(engine.log(chances + 0), {x: [90, 0]}))
    assert "its logit is 180 below" in story(error)
    assert code(error.details["because"][0]).startswith("chances =")


def test_an_epsilon_that_a_half_constant_has_lost(tf):
    x = tf.placeholder(tf.float16, [2])
    error = raised(lambda: graphdbg.guard(tf.Session()).run(1 / (x + 1e-8), {x: [1, 0]}))
    assert "epsilon is lost in float16" in error.details["cause"]


def test_on_onnx():
    nodes = [node("Sigmoid", "x", "p", "gate"), node("Sub", "one p", "q"), node("Log", "q", "y")]
    guarded = graphdbg.guard(session(nodes, one=np.float32(1)))
    assert story(raised(lambda: guarded.run(None, feed(0, 40)))).startswith("gate saturated")
