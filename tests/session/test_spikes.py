"""Spikes in graphs and traced functions. PyTorch has a file of its own."""

import numpy as np
import pytest

import graphdbg
from tests.support import ask, started


def batches(spoilt=30):
    random = np.random.default_rng(0)
    for number in range(1, 41):
        batch = random.normal(size=(16, 8)).astype(np.float32)
        batch[5] *= 300 if number == spoilt else 1
        yield batch


def spike_of(program):
    with pytest.raises(graphdbg.NumericsError) as raised:
        program()
    assert [each["sample"] for each in raised.value.details["spike"]["samples"]] == [5]
    return raised.value


def test_evaluations_of_a_session_have_a_range_of_their_own(engine):
    x = engine.placeholder(engine.float32, [None, 8], name="x")
    weight = engine.Variable(np.ones((8, 1), np.float32), name="w")
    loss = engine.reduce_mean(engine.square(engine.matmul(x, weight)), name="loss")
    train = engine.train.GradientDescentOptimizer(1e-7).minimize(loss)
    session = graphdbg.guard(started(engine), spikes=True)

    def program():
        for number, (batch, other) in enumerate(zip(batches(), batches(None), strict=True)):
            session.run([train, loss], {x: batch})
            if number >= 15:
                session.run(loss, {x: other * 30})

    error = spike_of(program)
    assert error.report.startswith("loss:0 leapt to ") and error.details["run"] == 44
    assert [each["name"] for each in error.details["spike"]["layers"]] == ["w"]
    dumped = ask(graphdbg.open_dump(error.dump_path).latest, "why")
    assert "sample 5 of the 16 in x carries" in dumped


def test_a_guard_that_sees_no_loss_says_so(mini, capsys):
    with graphdbg.guard(mini.Session(), spikes=True) as session:
        session.run(mini.constant([1.0, 2.0]))
    assert "No run has given a loss" in capsys.readouterr().err


def test_a_jitted_step(capsys):
    import jax

    @jax.jit
    def step(params, x):
        loss, slope = jax.value_and_grad(lambda w: ((x @ w) ** 2).mean())(params)
        return params - 1e-7 * slope, loss

    def program(watched):
        params = jax.numpy.ones((8, 1))
        for batch in batches():
            params, _ = watched(params, batch)

    assert spike_of(lambda: program(graphdbg.guard(step, spikes=True))).details["run"] == 30
    program(graphdbg.wrap(step, commands=['run -f "`loss` > 100"', "why"]))
    assert "sample 5 of the 16 in x carries" in capsys.readouterr().out


def test_an_eager_tensorflow_step_gives_its_loss_and_norm_when_skipped(capsys):
    import tensorflow as tf

    weight = tf.Variable([3.0, 4.0])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight**2)
        weight.assign_sub(0 * tape.gradient(loss, weight))

    watched = graphdbg.wrap(step, commands=["run -t 4", "tags"])
    for _ in range(4):
        watched()
    rows = [each.split()[1:] for each in capsys.readouterr().out.splitlines()]
    assert ["4", "4", "10", "gradient_norm"] in rows and ["4", "4", "25", "loss"] in rows


def test_the_running_mean_of_keras_does_not_hide_a_spike():
    import keras

    x = np.random.default_rng(0).normal(size=(16 * 80, 8)).astype(np.float32)
    x[16 * 75 + 5] *= 20
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    guarded = graphdbg.guard(model, spikes=True)
    error = spike_of(lambda: guarded.fit(x, x, batch_size=16, shuffle=False, verbose=0))
    assert "batch 76" in error.report
