import importlib
import math
import os
import re

import numpy as np
import pytest

import graphdbg
from graphdbg.backends.protocol import Averaging
from graphdbg.session.means import RunningMeans
from tests.support import script, shell

FITS = """
import keras, numpy as np

x = np.ones((122, 2), "float32")  # so the last batch is short
y = np.ones((122, 1), "float32")
y[4 * 30 + 1] = 20
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.0), "mse")
model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_the_loss_of_keras_is_that_of_the_batch_on_every_back_end(backend, tmp_path):
    importlib.import_module(backend)
    commands = ['run -f "`loss` > 20"', "pt loss", "health", "why", "exit"]
    options = [word for each in commands for word in ("-c", each)]
    environment = {**os.environ, "KERAS_BACKEND": backend}
    done = shell("run", *options, script(tmp_path, FITS), env=environment, preload="keras")
    _, stop, printed, health, why, *_ = done.stdout.split("graphdbg> ")
    assert "holds in run #31, where loss = 200.5." in stop and "200.5" in printed
    assert "sample 1 of the 2 in" in why
    assert not re.search(r"^loss .*% +\d\S* +\S+ +\S+x$", health, re.MULTILINE)


def test_a_guard_on_keras_says_when_the_mean_is_too_coarse_to_show_a_spike(tmp_path):
    source = FITS.replace("y[4 * 30 + 1] = 20", "y[0] = 1e7")
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow"}
    done = shell("run", "--spikes", script(tmp_path, source), env=environment, preload="keras")
    assert done.returncode == 0 and done.stderr.count("A spike may go unseen") == 1


def undone(losses, is_training=True, is_sure=True):
    means = RunningMeans()
    totals = np.cumsum(losses, dtype=np.float32)
    return [
        float(means.undo(Averaging(k, is_training, is_sure), {"result.loss": x}).get("loss", -1))
        for k, total in enumerate(totals, 1)
        for x in [np.array(total / np.float32(k))]
    ]


def test_a_loss_that_rounding_has_wiped_out_is_not_made_up():
    assert undone([1, 3, 1e12, 2, 2]) == pytest.approx([1, 3, 1e12, -1, -1])


def test_an_infinite_loss_stays_infinite():
    assert undone([1, math.inf, 1]) == [1, math.inf, math.inf]


@pytest.mark.parametrize("doubt", ["is_training", "is_sure"])
def test_validation_and_a_custom_step_give_no_loss(doubt):
    assert undone([1, 3], **{doubt: False}) == [-1, -1]


@pytest.mark.parametrize("is_counted", [False, True])
def test_a_short_batch_is_weighed_by_its_samples(is_counted):
    means, losses, rows = RunningMeans(), np.array([1.0, 3, 100]), np.array([32, 32, 1])
    for k, total in enumerate(np.cumsum(rows)):
        averaging = Averaging(k + 1, True, True, total.item if is_counted else None, k == 2)
        mean = np.array(losses[: k + 1] @ rows[: k + 1] / total)
        found = means.undo(averaging, {"loss:0": mean}, {"x": np.ones(rows[k])}.copy)
        assert found["loss"] == pytest.approx(losses[k])


def test_the_short_last_batch_of_tf_keras_is_a_spike():
    import tf_keras

    x, y = np.ones((97, 1), "float32"), np.float32([*[1] * 96, 12])
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(tf_keras.optimizers.SGD(0.0), "mse")
    with pytest.raises(graphdbg.NumericsError, match="144"):
        graphdbg.guard(model, spikes=True).fit(x, y, batch_size=3, shuffle=False, verbose=0)
