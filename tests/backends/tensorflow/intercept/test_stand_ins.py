"""Each kind of target is watched, and its stand-in passes for it."""

import pickle
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphdbg
from graphdbg.backends.tensorflow import private
from tests.backends.tensorflow.support import code, raised

GOOD, BAD = tf.constant([1.0, 4]), tf.constant([1.0, -4])


def root(x):
    y = tf.sqrt(x)
    return y + 1


def blames_the_root(target):
    assert target(GOOD).numpy().tolist() == [2, 3]
    return code(raised(lambda: target(BAD)).details["origin"]) == "y = tf.sqrt(x)"


class Module(tf.Module):
    def __init__(self):
        self.scale = tf.Variable(1.0, name="scale")

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def __call__(self, x):
        with tf.name_scope("head"):
            return root(x * self.scale)


@pytest.mark.parametrize(
    "make",
    [
        lambda: root,
        lambda: tf.function(root),
        lambda: tf.function(root, jit_compile=True),
        lambda: tf.function(lambda x: tf.function(root)(x)),
        lambda: lambda x: tf.function(root)(tf.identity(x)),
        lambda: tf.function(root).get_concrete_function(GOOD),
        lambda: tf.function(lambda x: tf.cond(x[0] > 0, lambda: root(x), lambda: x)),
        lambda: tf.function(lambda x: tf.map_fn(root, x)),
        Module,
    ],
)
def test_a_target(make):
    assert blames_the_root(graphdbg.guard(make()))


def test_retracing_and_keywords():
    step = graphdbg.guard(tf.function(root))
    assert step(x=4.0) == 3 and step(tf.ones([3, 1])).shape == (3, 1)
    assert blames_the_root(step) and step.run_call_count == 4


def test_a_decorated_method():
    class Model:
        @graphdbg.guard
        @tf.function
        def step(self, x):
            return root(x)

    assert blames_the_root(Model().step)


def test_variables_that_the_first_call_makes():
    made = []

    @graphdbg.guard
    @tf.function
    def step(x):
        if not made:
            made.append(tf.Variable(x * 0 + 1))
        return root(x * made[0])

    assert blames_the_root(step)


def test_a_variable_that_is_an_argument():
    step = graphdbg.guard(tf.function(lambda v: v.assign(tf.sqrt(v - 1))))
    assert step(tf.Variable(5.0)) == 2
    assert "square root" in raised(lambda: step(tf.Variable(0.0))).report


def test_a_mask_that_is_captured_is_intended():
    mask = tf.constant([0, -np.inf])
    assert graphdbg.guard(tf.function(lambda x: x + mask))(GOOD)[1] == -np.inf


def test_a_guarded_function_nests_differentiates_and_exports(tmp_path):
    @graphdbg.guard
    @tf.function(input_signature=[tf.TensorSpec([2])])
    def step(x):
        if x[0] > 0:  # which needs AutoGraph
            x = root(x)
        return x

    assert tf.function(lambda x: step(x) * 2)(GOOD).numpy().tolist() == [4, 6]
    with tf.GradientTape() as tape:
        tape.watch(GOOD)
        y = step(GOOD)
    assert tape.gradient(y, GOOD).numpy().tolist() == [0.5, 0.25]
    module = tf.Module()
    module.step = step
    tf.saved_model.save(module, tmp_path)
    assert tf.saved_model.load(tmp_path).step(GOOD).numpy().tolist() == [2, 3]


def test_a_saved_model_has_its_function_and_scope_in_place_of_a_line(tmp_path):
    tf.saved_model.save(Module(), tmp_path)
    loaded = graphdbg.guard(tf.saved_model.load(tmp_path))
    for call in (loaded, loaded.signatures["serving_default"]):
        call(GOOD)
        report = raised(lambda: call(BAD)).report  # noqa: B023
        assert "head/Sqrt" in report and "in the function __call__, scope head" in report


def test_a_guarded_model_saves_and_is_a_layer(tmp_path):
    model = graphdbg.guard(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]))
    x = np.ones((1, 2), "f")
    model.save(tmp_path / "a.keras")
    keras.saving.save_model(model, tmp_path / "b.keras")
    model.export(tmp_path / "export", verbose=False)
    inputs = keras.Input((2,))
    copies = [keras.saving.load_model(tmp_path / f"{name}.keras") for name in "ab"]
    copies += [pickle.loads(pickle.dumps(model)), keras.Model(inputs, model(inputs))]
    assert isinstance(model, keras.Model) and all(each(x) == model(x) for each in copies)


def test_a_block_finds_functions_and_leaves_no_patch(tmp_path):
    import gc

    gc.collect()
    places = [private.FUNCTION_CALL, (tf.GradientTape, "gradient"), (keras.Layer, "__call__")]
    before = [getattr(*each) for each in places]
    with graphdbg.guard() as block:
        tf.train.Checkpoint(v=tf.Variable(np.nan)).save(tmp_path / "checkpoint")
        assert blames_the_root(tf.function(root)) and block._observer.run_count == 2
    assert before == [getattr(*each) for each in places]


def test_a_function_that_runs_no_op_is_said_to_be_unchecked(capsys):
    graphdbg.guard(lambda: tf.float32)()
    assert "nothing in it was checked" in capsys.readouterr().err


def in_a_branch(inner):
    return tf.function(lambda x: tf.cond(x[0] > 0, lambda: inner(x), lambda: x))


def through_a_function_that_was_traced_before(inner):
    middle = tf.function(lambda x: inner(x))
    middle(GOOD)
    return tf.function(lambda x: middle(x))


@pytest.mark.parametrize("inner", [root, tf.function(root)], ids=["plain", "traced"])
@pytest.mark.parametrize(
    "around", [tf.function, in_a_branch, through_a_function_that_was_traced_before]
)
def test_each_call_of_a_function_around_a_stand_in_is_a_run(around, inner):
    guarded = graphdbg.guard(inner)
    assert blames_the_root(around(lambda x: guarded(x)))
    assert np.isnan(tf.function(lambda x: inner(x))(BAD)[1])


def test_a_guarded_model_is_watched_in_a_traced_step_and_in_another_model():
    def backbone():
        return graphdbg.guard(keras.Sequential([keras.Input((2,)), keras.layers.Lambda(root)]))

    first, second = backbone(), backbone()
    assert blames_the_root(tf.function(lambda x: first(x[None])[0]))
    whole = keras.Sequential([keras.Input((2,)), second, keras.layers.Dense(1)])
    whole.compile("sgd", "mse")
    error = raised(lambda: whole.fit(BAD[None], np.ones(1), verbose=0))
    assert code(error.details["origin"]) == "y = tf.sqrt(x)"


def test_a_warning_keeps_the_line_of_the_caller():
    def step(x):
        warnings.warn("old", stacklevel=2)
        return x + 1

    with pytest.warns(UserWarning, match="old") as caught:
        graphdbg.guard(step)(GOOD)
    assert code({"file": caught[0].filename, "line": caught[0].lineno}).startswith("graphdbg.guard")
