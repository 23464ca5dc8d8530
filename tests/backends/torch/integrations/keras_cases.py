"""Cases for Keras on PyTorch, in one process, since Keras picks its back end on import.

Prints, as JSON, None for each case that holds and a traceback for each that does not.
"""

import copy
import gc
import io
import json
import sys
import tempfile
import traceback
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

import numpy as np
import pytest

import graphdbg

with graphdbg.guard():  # before the imports, as under `graphdbg run`
    gc.set_threshold(50_000)  # they and the compiler make millions of objects
    sys.modules["tensorflow"] = None  # Keras would take seconds to import it, to no purpose
    import keras
    import torch
    from keras import layers, ops

    WAS_PATCHED_ON_IMPORT = hasattr(keras.Model, "train_function")

from tests.backends.torch.support import assert_blames_the_mark, fault_of
from tests.support import left_for_the_collector

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32") * 0.3
Y = X[:, :1]
BAD = X.copy()
BAD[21] = [500, -500, 500, -500]


class Root(layers.Layer):
    def call(self, x):
        return ops.sqrt(x + 9)  # origin


class Length(layers.Layer):
    def call(self, x):
        return ops.sqrt(ops.sum(x * x, axis=1, keepdims=True))  # origin


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(ops.log(x + 9)))  # origin
        return x


class Noise(layers.Layer):
    def call(self, x):
        return x + keras.random.normal(ops.shape(x)) / 10


class Spy(layers.Layer):
    def call(self, x):
        if not x.is_meta:
            SEEN.append(x.detach().clone().numpy().tobytes())
        return x


SEEN = []


def model_of(*middle, optimizer="adam", **options):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((4,))
    x = layers.Dense(8, name="hidden")(x)
    for each in middle:
        x = each()(x)
    model = keras.Model(inputs, layers.Dense(1, name="head")(x), name="net")
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def dropout():
    return layers.Dropout(0.3)


def fit(model, x=X, epochs=2, **options):
    options |= {"batch_size": 8, "shuffle": False, "verbose": 0}
    return model.fit(x, Y, epochs=epochs, **options).history


def state_of(model):
    return [each.numpy().tobytes() for each in (*model.variables, *model.optimizer.variables)]


def raised_by(program):
    with pytest.raises(graphdbg.NumericsError) as raised:
        program()
    return raised.value


def case_keras_is_found_when_it_imports_pytorch():
    assert WAS_PATCHED_ON_IMPORT
    assert not hasattr(keras.Model, "train_function")


def case_a_healthy_step_is_freed_without_the_garbage_collector():
    model = model_of(dropout, Root)
    with graphdbg.guard():
        fit(model)
        assert "Tensor" not in left_for_the_collector(lambda: fit(model))


def case_a_report_speaks_keras():
    for trace in (False, True):
        error = fault_of(lambda: fit(model_of(dropout, Root), BAD), trace=trace)
        assert_blames_the_mark(error)
        assert "loss:0 is nan in run #3 (step 3, epoch 1, batch 3)" in error.report, error.report
        for words in ("net/root/sqrt", "the layer root (Root)", "sample 5 of x"):
            assert words in error.report, error.report


def case_a_built_in_layer_has_the_line_that_applied_it():
    def program():
        inputs = keras.Input((4,))
        big = layers.Dense(8, activation="exponential", name="big")
        outputs = big(inputs)  # origin
        model = keras.Model(inputs, layers.Dense(1)(outputs))
        model.compile("adam", "mse", steps_per_execution=2)
        fit(model, BAD)

    error = fault_of(program)
    assert_blames_the_mark(error)
    assert "(step 3, epoch 1, batches 3 to 4)" in error.report, error.report


def case_a_stand_in_watches_each_method():
    for call in (
        lambda model: fit(model, BAD),
        lambda model: model.train_on_batch(BAD, Y),
        lambda model: model.evaluate(BAD, Y, verbose=0),
        lambda model: model.predict(BAD, verbose=0),
        lambda model: model(BAD),
    ):
        model = model_of(Root)
        fit(model, epochs=1)
        assert_blames_the_mark(raised_by(lambda: call(graphdbg.guard(model))))  # noqa: B023


def case_a_bad_gradient_is_blamed_before_the_update():
    x = X.copy()
    x[2] = 0
    model = model_of(Length)
    before = [each.tobytes() for each in model.get_weights()]
    error = raised_by(lambda: fit(graphdbg.guard(model), x))
    assert_blames_the_mark(error)
    assert error.report.startswith("hidden/kernel/grad"), error.report
    assert before == [each.tobytes() for each in model.get_weights()]


def case_a_stand_in_saves_and_nests():
    model = graphdbg.guard(model_of(dropout))
    fit(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/a.keras")
        keras.saving.save_model(model, f"{folder}/b.keras")
        copies = [keras.saving.load_model(f"{folder}/{name}.keras") for name in "ab"]
    inputs = keras.Input((4,))
    for each in (*copies, copy.deepcopy(model), keras.Model(inputs, model(inputs))):
        assert np.array_equal(each.predict(X, verbose=0), model.predict(X, verbose=0))


def case_healthy_training_is_unchanged():
    def train():
        model = model_of(dropout, Noise, Penalty, layers.BatchNormalization)
        return fit(model, validation_data=(X, Y)), state_of(model)

    bare = train()
    for trace in (False, True):
        with graphdbg.guard(trace=trace):
            assert train() == bare


def case_a_replay_draws_the_same_and_leaves_no_trace():
    def train(x):
        model = model_of(dropout, Noise, Spy, Root, layers.BatchNormalization)
        SEEN.clear()
        fit(model, x, epochs=1)
        return state_of(model), keras.random.normal((2,)).tolist(), len(SEEN)

    for x in (BAD, np.roll(BAD, -16, axis=0)):  # in the first step, Keras has no global seed yet
        *bare, calls = train(x)
        real = set(SEEN)
        with graphdbg.guard(on_fault="warn"):
            *guarded, more_calls = train(x)
        assert more_calls > calls
        assert set(SEEN) == real
        assert guarded == bare


def case_an_added_loss_is_replayed():
    assert_blames_the_mark(fault_of(lambda: model_of(Penalty).train_on_batch(BAD, Y)))


def case_an_update_that_makes_a_nan_is_caught():
    class Careless(keras.optimizers.Optimizer):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, gradient / ops.abs(gradient))  # origin

    x = X * [0, 1, 1, 1]
    error = fault_of(lambda: fit(model_of(optimizer=keras.optimizers.Adam(epsilon=0.0)), x))
    for words in ("optimizer/Adam", "hidden/kernel", "batch 1"):
        assert words in error.report, error.report
    assert_blames_the_mark(fault_of(lambda: fit(model_of(optimizer=Careless(0.1)), x)))


@contextmanager
def mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def half_model(*middle, inner="Adam"):
    keras.utils.set_random_seed(0)
    with mixed_precision():
        parts = [keras.Input((4,)), layers.Dense(8, use_bias=False), *(each() for each in middle)]
        model = keras.Sequential([*parts, layers.Dense(1)])
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.get(inner), initial_scale=2.0**26)
    model.compile(scaler, "mse")
    return model


def case_a_loss_scaler_may_skip_steps():
    bare = fit(half_model(dropout), epochs=5)
    for trace in (False, True):
        model = half_model(dropout)
        assert fit(graphdbg.guard(model, trace=trace), epochs=5) == bare
        assert 0 < int(model.optimizer.iterations.numpy()) < 12


def case_a_loss_scaler_does_not_hide_a_fault():
    x = X.copy()
    x[::8] = 0
    assert_blames_the_mark(fault_of(lambda: fit(half_model(Length), x, epochs=9)))


def case_a_compiled_loss_scaler_may_skip_steps_but_not_all():
    model, x = half_model(Length, inner="SGD"), X.copy()
    model.jit_compile, x[::8] = True, 0
    with torch.compiler.set_stance(force_backend="eager"):
        with graphdbg.guard():
            fit(model, epochs=5)
        assert 0 < int(model.optimizer.iterations.numpy()) < 20
        assert_blames_the_mark(fault_of(lambda: fit(model, x, epochs=2)))


def case_a_loop_of_the_programs_own():
    def program():
        model = model_of(dropout, Root)
        for x in np.split(BAD, 4):
            model.zero_grad()
            model(x, training=True).square().mean().backward()
            with torch.no_grad():
                weights = model.trainable_weights
                model.optimizer.apply([each.value.grad for each in weights], weights)

    error = fault_of(program)
    assert_blames_the_mark(error)
    assert "run #3" in error.report, error.report


def case_a_fault_in_the_loss_has_no_origins_in_its_gradients():
    def big():
        spread = keras.initializers.RandomNormal(0, 40)
        return layers.Dense(8, activation="exponential", kernel_initializer=spread)

    error = fault_of(lambda: fit(model_of(dropout, layers.BatchNormalization, big)))
    assert "Origin  backward/" not in error.report, error.report


def case_validation_is_placed():
    error = fault_of(lambda: fit(model_of(Root), validation_data=(BAD, Y)))
    assert_blames_the_mark(error)
    assert "result.loss:0 is nan" in error.report, error.report
    assert "epoch 1, batch 3 of evaluate" in error.report, error.report


def case_the_prompt_works():
    commands = ["run -f has_inf_or_nan", "why", "inject net/root/add:0 1", "exit"]
    model = graphdbg.wrap(model_of(dropout, Root), commands=commands, ui="plain")
    shown = io.StringIO()
    with redirect_stdout(shown), redirect_stderr(shown), suppress(SystemExit):
        fit(model, BAD)
    for words in ("run #3", "Origin  net/root/sqrt", "Cured"):
        assert words in shown.getvalue(), shown.getvalue()


def case_a_compiled_step_is_blamed_on_its_line():
    model = model_of(Root, optimizer="sgd", jit_compile=True)
    with torch.compiler.set_stance(force_backend="eager"):
        assert_blames_the_mark(fault_of(lambda: fit(model, BAD)))


def main():
    gc.freeze()  # each guard with no target would search all of Keras and PyTorch
    gc.get_freeze_count = lambda: 0
    outcomes = {}
    for name, case in list(globals().items()):
        if name.startswith("case_") and all(word in name for word in sys.argv[1:]):
            try:
                outcomes[name] = case()
            except BaseException:
                outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
