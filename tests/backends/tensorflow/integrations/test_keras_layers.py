"""Keras 3 and tf-keras, and reports in their words."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphdbg
from graphdbg.analysis.nan.diagnosis import diagnose
from tests.backends.tensorflow.support import code, found, raised

X = np.linspace(1, 2, 32, dtype="f").reshape(16, 2)
FORMS = [{}, {"steps_per_execution": 2}, {"jit_compile": True}, {"run_eagerly": True}]


@pytest.fixture(params=[keras, tf_keras], ids=["keras", "tf_keras"])
def library(request):
    return request.param


def built(library, **options):
    library.utils.set_random_seed(0)
    # Under XLA tf-keras draws from one stream for the whole process, which no seed resets.
    rate = 0 if library is tf_keras and "jit_compile" in options else 0.2
    root = library.layers.Lambda(lambda x: tf.sqrt(x), name="root")
    layers = [root, library.layers.Dropout(rate), library.layers.Dense(1)]
    model = library.Sequential([library.Input((2,)), *layers])
    model.compile("sgd", "mse", **options)
    return model


def fit(model, x=X, **options):
    return model.fit(x, np.ones(16), batch_size=4, epochs=2, shuffle=False, verbose=0, **options)


def spoilt(row):
    return np.where(np.arange(16)[:, None] == row, -1, X).astype("f")


@pytest.mark.parametrize("options", FORMS)
def test_training_is_unchanged_and_then_a_fault_is_found(library, options, capsys):
    bare = built(library, **options)
    validation = {} if options else {"validation_data": (X, np.ones(16))}
    expected = fit(bare, **validation).history
    guarded = graphdbg.guard(built(library, **options))
    assert fit(guarded, **validation).history == expected
    pairs = zip(bare.get_weights(), guarded.get_weights(), strict=True)
    assert all((a == b).all() for a, b in pairs)
    assert guarded.run_call_count >= 4 and "graphdbg" not in capsys.readouterr().err
    blames_the_root(raised(lambda: fit(guarded, spoilt(9))), "steps_per_execution" in options)


def blames_the_root(error, takes_two_batches=False):
    assert "tf.sqrt" in code(error.details["origin"]) and not error.details["other_origins"]
    assert "in the layer root (Lambda)" in error.report
    assert f"epoch 1, {'batches 3 to 4' if takes_two_batches else 'batch 3'})" in error.report


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
def test_a_fault_in_fit_with_no_target(library, options):
    model = built(library, **options)
    error = found(lambda: fit(model, spoilt(9)))
    blames_the_root(error)
    run = graphdbg.open_dump(error.dump_path).latest
    assert run.step == 3 and set(run.batch.values()) <= {0} and np.isnan(run.tensor(run.loss))


def test_evaluate_predict_and_a_plain_call(library):
    model = graphdbg.guard(built(library))
    for words, call in {
        "batch 2 of evaluate": lambda: model.evaluate(spoilt(5), np.ones(16), 4, verbose=0),
        "batch 2 of predict": lambda: model.predict(spoilt(5), 4, verbose=0),
        "in sample 5": lambda: model(tf.constant(spoilt(5))),
    }.items():
        assert words in raised(call).report


def functional(library):
    inputs = library.Input((2,))
    hidden = library.layers.Dense(1, kernel_initializer="ones", name="first")(inputs)
    outputs = library.layers.Activation("exponential")(hidden)
    model = library.Model(inputs, outputs)
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("is_built_first", [False, True])
def test_a_built_in_layer_has_the_line_that_applied_it(library, is_built_first):
    model = functional(library) if is_built_first else None
    with graphdbg.guard():
        error = raised(lambda: fit(model or functional(library), X * 50))
    assert code(error.details["origin"]).startswith("outputs =") and "(Activation)" in error.report


def test_weights_go_by_their_paths(library, tmp_path):
    fit(graphdbg.record(functional(library), tmp_path, runs=[1]), X / 9)
    assert "first/kernel" in graphdbg.open_dump(tmp_path).latest.writes


def test_a_nan_from_the_pipeline(library):
    dataset = tf.data.Dataset.from_tensor_slices((spoilt(5), np.ones(16))).batch(4)
    dataset = dataset.map(lambda x, y: (tf.sqrt(x), y))
    details = raised(lambda: graphdbg.guard(built(library)).fit(dataset, verbose=0)).details
    assert "input pipeline" in details["cause"] and "dataset.map" in code(details["origin"])


@pytest.mark.parametrize("is_singular", [False, True])
def test_a_loss_scaler(library, is_singular):
    library.utils.set_random_seed(0)
    dense = library.layers.Dense(1, dtype="mixed_float16")
    model = library.Sequential([library.Input((2,)), dense])
    scaling = library.mixed_precision.LossScaleOptimizer
    power = 0.5 if is_singular else 2

    def loss(_, y):
        return tf.reduce_mean((tf.cast(y, tf.float32) * (not is_singular)) ** power)

    model.compile(scaling(library.optimizers.SGD(), initial_scale=2.0**30), loss)
    before = model.get_weights()[0]

    def train():
        graphdbg.guard(model).fit(X, np.ones(16), batch_size=1, epochs=2, verbose=0)

    if is_singular:
        assert "skipped 32 steps in a row" in raised(train).report
    else:
        train()
        assert (model.get_weights()[0] != before).any()


def test_an_unedited_eager_loop():
    model, optimizer = built(keras), keras.optimizers.Adam()

    def train():
        with graphdbg.guard():
            for x in (X, X, spoilt(3), X):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(model(x, training=True) ** 2)
                optimizer.apply(
                    tape.gradient(loss, model.trainable_weights), model.trainable_weights
                )

    error = raised(train)
    assert error.report.startswith("loss is nan in run #3") and "root (Lambda)" in error.report


def test_a_shared_layer_is_blamed_where_it_was_applied_to_the_bad_input(library):
    with graphdbg.guard():
        tower = library.layers.Dense(1, "exponential", kernel_initializer="ones")
        a, b = library.Input((2,)), library.Input((2,))
        left = tower(a)
        right = tower(b)
        model = library.Model([a, b], [left, right])
        for given, line in ([X, X * 99], "right = tower(b)"), ([X * 99, X], "left = tower(a)"):
            error = raised(lambda: model.predict(given, verbose=0))  # noqa: B023
            assert code(error.details["origin"]) == line


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_an_infinite_learning_rate_is_blamed_in_its_first_step(library, optimizer):
    model = built(library)
    model.compile(optimizer, "mse")
    model.optimizer.learning_rate.assign(np.inf)
    report = raised(lambda: fit(graphdbg.guard(model))).report
    assert "in run #1" in report and "learning_rate" in report.partition("Origin")[2]


@pytest.mark.parametrize("watch", ["guard", "record", "screen"])
def test_a_ctc_loss_with_its_own_functions_and_infinities(watch, tmp_path, capsys):
    model = keras.Sequential([keras.Input((4, 2)), keras.layers.Dense(3)])
    model.compile("sgd", keras.losses.CTC())
    x = np.ones((4, 4, 2), "f")
    x[3, 1, 1] = np.nan
    watched = {
        "guard": lambda: graphdbg.guard(model, dump_root=tmp_path, on_fault="warn"),
        "record": lambda: graphdbg.record(model, tmp_path),
        "screen": lambda: graphdbg.wrap(
            model, dump_root=tmp_path, commands=["run -f has_inf_or_nan"] * 2
        ),
    }[watch]()
    watched.fit(x, np.array([[1, 2]] * 4), batch_size=2, shuffle=False, verbose=0)
    run = graphdbg.open_dump(tmp_path).latest
    assert run.number == 2 and [each.is_input for each in diagnose(run).origins] == [True]
    assert "could not" not in capsys.readouterr().err


def test_a_compiled_classifier_with_float_labels_is_watched_in_silence(capsys):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=True)
    fit(graphdbg.guard(model))
    assert "graphdbg" not in capsys.readouterr().err
