import re
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import graphdbg
from graphdbg.backends.tensorflow.intercept.function import call, long_loops
from tests.backends.tensorflow.support import code, raised


def test_a_label_out_of_range_under_xla():
    def loss(labels):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.ones([2, 3]))
        return tf.reduce_mean(losses)

    labels = tf.constant([0, 3])
    details = raised(lambda: graphdbg.guard(tf.function(loss, jit_compile=True))(labels)).details
    assert "the label 3 is out of range" in details["cause"]
    assert code(details["origin"]).startswith("losses =")
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        graphdbg.guard(tf.function(loss))(labels)
    assert "the label 3 is out of range" in caught.value.__notes__[0]


def test_a_replay_draws_what_xla_drew(tmp_path):
    draw = tf.function(
        lambda seed: tf.random.stateless_normal([3], seed, name="draw") * 2, jit_compile=True
    )
    result = graphdbg.record(draw, tmp_path)(tf.constant([1, 2]))
    assert np.allclose(graphdbg.open_dump(tmp_path).latest.tensor("draw") * 2, result)


def batches(*values):
    return tf.data.Dataset.from_tensor_slices(tf.constant(values))


def over_a_dataset(dataset, total):
    for x in dataset:
        y = tf.sqrt(x)
        total.assign_add(y)


def over_an_iterator(dataset, total):
    for x in iter(dataset):
        y = tf.sqrt(x)
        total.assign_add(y)


def into_a_result(dataset, total):
    found = 0.0
    for x in dataset:
        y = tf.sqrt(x)
        found += y
    return total.assign(found)


def reduced(dataset, total):
    def add(found, x):
        y = tf.sqrt(x)
        return found + y

    return total.assign(dataset.reduce(0.0, add))


LOOPS = [over_a_dataset, over_an_iterator, into_a_result, reduced]


@pytest.mark.parametrize("loop", LOOPS[:2])
def test_a_dataset_loop_inside(loop):
    step, total = graphdbg.guard(tf.function(loop)), tf.Variable(0.0)
    step(batches(1.0, 4, 9), total)
    assert total == 6
    origin = raised(lambda: step(batches(1.0, 4, -9, 1), total)).details["origin"]
    assert (code(origin), origin["iteration"]) == ("y = tf.sqrt(x)", 2)


def normalize(x):
    centred = x - 1
    return centred / centred


@pytest.mark.parametrize("way", ["batch", "iterator", "dataset"])
def test_a_nan_from_a_map(way):
    dataset, total = batches(2.0, 1).map(normalize).prefetch(1), tf.Variable(0.0)
    iterator = iter(dataset)
    loops = {
        "batch": lambda: list(map(tf.function(lambda x: x * 2), dataset)),
        "iterator": lambda: list(map(tf.function(lambda each: next(each) * 2), [iterator] * 2)),
        "dataset": lambda: tf.function(over_a_dataset)(dataset, total),
    }
    with graphdbg.guard():
        details = raised(loops[way]).details
    assert "came from the input pipeline, whose Dataset.map runs normalize" in details["cause"]
    assert code(details["origin"]) == "return centred / centred"


@pytest.mark.parametrize("calling", [tf.py_function, tf.numpy_function])
def test_a_nan_from_python(calling):
    def load(x):
        return np.float32(np.nan) * np.asarray(x)

    step = graphdbg.guard(tf.function(lambda x: calling(load, [x], tf.float32) + 1))
    details = raised(lambda: step(tf.ones(2))).details
    assert "came from the Python function load" in details["cause"]
    assert code(details["origin"]) == "def load(x):"


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_wrong_answer(jit_compile):
    step = graphdbg.guard(tf.function(lambda x: tf.argmax(tf.sqrt(x) * 2), jit_compile=jit_compile))
    assert step(tf.constant([1.0, 4])) == 1
    assert "finite but wrong" in raised(lambda: step(tf.constant([1.0, -4]))).report


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.float64, tf.complex64])
def test_the_filter_sees_a_harmless_value_deep_inside_and_replays_nothing_before(
    dtype, capsys, tmp_path
):
    @tf.function
    def step(x):
        for _ in tf.range(3):
            if tf.reduce_any(tf.math.real(x) > 0):
                x = tf.where(x == 0, x, 1 / x) * 2
        return x

    wrapped = graphdbg.wrap(step, commands=["run -f has_inf_or_nan"], dump_root=tmp_path)
    for second in (1, 2, 0, 0):
        wrapped(tf.constant([1, second], dtype))
    assert [run.number for run in graphdbg.open_dump(tmp_path).runs] == [3]
    assert "harmless" in capsys.readouterr().out


def test_profiling(capsys):
    graphdbg.wrap(tf.function(lambda x: x @ x), commands=["run -p"])(tf.ones([2, 2]))
    assert "MatMul" in capsys.readouterr().out


def test_a_search_that_could_not_look_does_not_say_that_it_found_nothing(monkeypatch, capsys):
    monkeypatch.setattr(call, "copy_for", None)
    step = graphdbg.wrap(tf.function(tf.sqrt), commands=["run -f has_inf_or_nan -t 2"])
    assert np.isnan([step(tf.constant(-1.0)) for _ in range(2)]).all()
    assert "2 of 2 runs could not be captured, and went unchecked" in capsys.readouterr().err


def test_a_replay_that_keeps_a_nan_which_the_real_call_dropped_says_so():
    """The graph optimizer moves `sqrt` past `reduce_max`, which spares it the negative number."""
    total, spoilt = tf.Variable(0.0), tf.Variable(0.0)

    @tf.function
    def step(x):
        spoilt.assign(x[0] / x[0] * float("inf") * 0)
        total.assign_add(tf.reduce_max(tf.sqrt(x)))
        return total * 1

    report = raised(lambda: graphdbg.guard(step)(tf.constant([-1.0, 4]))).report
    assert total == 2 and "the real run had none" in report


@pytest.fixture
def little_room(monkeypatch):
    """For ten small batches."""
    monkeypatch.setattr(long_loops, "MOST_KEPT_BYTES", 10 * 4200)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_fault_anywhere_in_a_long_loop_is_traced(loop, little_room, capsys):
    step, total = graphdbg.guard(tf.function(loop)), tf.Variable(0.0)
    step(batches(*[1.0] * 40), total)
    assert total == 40 and "graphdbg" not in capsys.readouterr().err
    for bad in (1, 22, 39):
        total.assign(0)
        values = np.where(np.arange(40) == bad, -1.0, 1).tolist()
        error = raised(partial(step, batches(*values), total))
        origin, first = error.details["origin"], re.search(r"its iteration (\d+)", error.report)
        assert code(origin) == "y = tf.sqrt(x)" and not error.details["other_origins"]
        assert origin["iteration"] + int(first[1] if first else 0) == bad


def test_a_long_loop_is_replayed_with_the_weights_and_draws_that_it_had(little_room):
    weight = tf.Variable(30.5)

    @graphdbg.guard
    @tf.function
    def train():
        for _ in tf.range(50):
            weight.assign_sub(1 + 1e-9 * tf.sqrt(weight) * tf.random.uniform([]))

    error = raised(train)
    assert "square root of a negative number" in error.report and "-0.5" in error.report
    assert "drawn anew" not in error.report


def test_a_loop_in_a_loop_that_outgrows_the_room_says_so(little_room, capsys):
    def epochs(dataset, total):
        for _ in tf.range(1):
            over_an_iterator(dataset, total)

    step, total = graphdbg.guard(tf.function(epochs)), tf.Variable(0.0)
    step(batches(*[1.0] * 20), total)
    assert total == 20 and "cannot be traced" in capsys.readouterr().err
    error = raised(lambda: step(batches(*[1.0] * 19, -1), total))
    assert error.details["origin"] is None and "cannot be traced" in error.report, error.report


def test_a_dict_batch_goes_by_its_keys_and_the_loss_is_loss():
    weight = tf.Variable(1.0)

    @graphdbg.guard
    @tf.function
    def step(batch, scale):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * batch["area"] / batch["price"]) + scale
        weight.assign_sub(tape.gradient(loss, weight))
        return loss

    error = raised(lambda: step({"price": tf.range(2.0), "area": tf.ones(2)}, tf.ones(())))
    run = graphdbg.open_dump(error.dump_path).latest
    assert error.report.startswith("loss is inf") and run.tensor("loss") == np.inf
    assert set(run.feeds) == {"batch.area:0", "batch.price:0", "scale:0"}


def test_an_op_that_needs_its_inputs_shapes():
    def diagonal(x):
        return tf.linalg.diag(tf.sqrt(tf.linalg.diag_part(x)), num_rows=2, num_cols=2)

    error = raised(lambda: graphdbg.guard(tf.function(diagonal))(-tf.eye(2)))
    assert "tf.sqrt" in code(error.details["origin"])


def test_an_op_that_raises_on_a_nan_from_python():
    def load():
        return np.float32([1, np.nan])

    step = tf.function(
        lambda: tf.debugging.check_numerics(tf.numpy_function(load, [], "float32"), "x")
    )
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        graphdbg.guard(step)()
    (note,) = caught.value.__notes__
    assert "InvalidArgumentError\nx : Tensor had NaN values\n" in note
    assert "came from the Python function load" in note
