import math

import numpy as np
import pytest

from graphdbg.analysis.spikes.detection import SpikeDetector


def spikes_in(**curves):
    """Each as the run's place and the tag that leapt."""
    detector = SpikeDetector()
    runs = (dict(zip(curves, each, strict=True)) for each in zip(*curves.values(), strict=True))
    judged = enumerate(detector.judge("step", each, learns=True) for each in runs)
    return [(k, leap.name) for k, spike in judged if spike for leap in spike.leaps]


def trained(seed, batch, task, rate, warm_up, steps=600):
    """The losses and gradient norms of a two-layer network under Adam."""
    random = np.random.default_rng(seed)
    teacher = random.normal(size=(12, 5))
    weights = [random.normal(size=shape) * 0.2 for shape in [(12, 32), (32, 5)]]
    means, squares = ([np.zeros_like(each) for each in weights] for _ in range(2))
    losses, norms = [], []
    for step in range(1, steps + 1):
        x = random.normal(size=(batch, 12))
        target = x @ teacher + random.normal(size=(batch, 5)) * 0.5
        hidden = np.maximum(x @ weights[0], 0)
        out = hidden @ weights[1]
        if task == "regression":
            loss, slope = np.mean((out - target) ** 2), 2 * (out - target) / out.size
        else:
            logs = out - np.logaddexp.reduce(out, 1, keepdims=True)
            labels = np.eye(5)[target.argmax(1)]
            loss, slope = -(logs * labels).sum() / batch, (np.exp(logs) - labels) / batch
        gradients = [x.T @ (slope @ weights[1].T * (hidden > 0)), hidden.T @ slope]
        for weight, mean, square, gradient in zip(weights, means, squares, gradients, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            size = np.sqrt(square / (1 - 0.999**step)) + 1e-8
            weight -= rate * min(step / warm_up, 1) * mean / (1 - 0.9**step) / size
        losses.append(loss)
        norms.append(math.hypot(*map(np.linalg.norm, gradients)))
    return losses, norms


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("batch", [1, 4, 16, 128])
def test_ordinary_training_has_no_spike(task, batch):
    for seed, (rate, warm_up) in enumerate([(1e-3, 1), (1e-2, 1), (1e-2, 200), (3e-2, 50)]):
        losses, norms = trained(seed, batch, task, rate, warm_up)
        assert spikes_in(loss=losses, gradient_norm=norms) == []


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("at", [15, 120, 590])
def test_a_leap_in_such_training_is_found_at_its_run(task, at):
    losses, norms = trained(0, 128, task, 1e-2, 50)
    losses[at] *= 8
    norms[at + 4] *= 20
    assert spikes_in(loss=losses, gradient_norm=norms) == [(at, "loss"), (at + 4, "gradient_norm")]


def noise(size=100, around=1.0):
    return list(around + np.random.default_rng(0).normal(size=size) * 0.05)


def test_a_loss_that_runs_away_in_small_steps_is_found():
    assert spikes_in(loss=noise() + [1.2**k for k in range(20)])[0] == (114, "loss")


def test_a_spike_does_not_hide_below_the_fall_that_came_before():
    fall = [0.7 + 5 * 0.7**k for k in range(40)]
    assert spikes_in(loss=[*fall, 2.5]) == [(40, "loss")]


def test_a_lasting_rise_becomes_the_new_range():
    assert [k for k, _ in spikes_in(loss=noise() + noise(around=9))] == [100, 101, 102]


@pytest.mark.parametrize("around", [0.0, -3.0])
def test_a_loss_may_be_negative(around):
    assert spikes_in(loss=[*noise(2000, around), 5.0]) == [(2000, "loss")]


def test_wobbles_of_a_converged_loss_do_not_count():
    assert spikes_in(loss=[0.7**k for k in range(100)] + [1e-8, 0.5]) == [(101, "loss")]


def test_an_overflowed_norm_is_a_loss_scalers_business_but_a_nan_loss_counts():
    found = spikes_in(loss=[*noise(), 1, math.nan], gradient_norm=[*noise(), math.inf, 1])
    assert found == [(101, "loss")]


def test_an_accuracy_may_leap():
    accuracy = [*noise(around=0.3), 0.99]
    assert spikes_in(loss=noise(101), accuracy=accuracy) == []
    assert spikes_in(first=noise(101), second=accuracy) == []
    assert spikes_in(first=noise(101), second=[*noise(), 50]) == [(100, "second")]
