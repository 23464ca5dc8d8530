import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphdbg
import graphdbg.mini as tf
from tests.support import ask, recorded, rows, started

MASK = np.float32([[0, 0, -np.inf]] * 3)
# Each keeps moderate values moderate, and passes a NaN on.
UNARY = [
    tf.tanh,
    tf.transpose,
    tf.negative,
    lambda x: x[::-1],
    lambda x: x - tf.reduce_mean(x, 1, keepdims=True),
    lambda x: tf.reshape(tf.reshape(x, [-1]), [3, 3]),
    lambda x: x + tf.nn.softmax(x + MASK),
    lambda x: tf.where(x > 0, tf.sqrt(x), x),
    lambda x: tf.concat([tf.log(-tf.abs(x) - 1), x], 0)[3:],
]
BINARY = [tf.add, tf.subtract, lambda a, b: tf.tanh(a * b), lambda a, b: tf.tanh(tf.matmul(a, b))]
FAULTS = [
    lambda x: tf.log(-tf.abs(x) - 1, name="fault"),
    lambda x: tf.sqrt(-tf.abs(x) - 1, name="fault"),
    lambda x: tf.divide(x - x, x - x, name="fault"),
    lambda x: tf.multiply(x - x, np.inf, name="fault"),
]


@given(
    st.lists(
        st.tuples(st.sampled_from(UNARY + BINARY), st.integers(0, 99)), min_size=1, max_size=12
    ),
    st.integers(0, 99),
    st.none() | st.sampled_from(FAULTS),
)
def test_one_fault_planted_among_decoys_is_found(tmp_path, layers, place, fault):
    with tf.Graph().as_default():
        tensors = [tf.constant(np.random.default_rng(place).normal(size=(3, 3)), tf.float32)]
        for depth, (layer, other) in enumerate(layers):
            inputs = [tensors[-1], tensors[other % len(tensors)]][: 1 + (layer in BINARY)]
            tensors.append(layer(*inputs))
            if fault and depth == place % len(layers):
                tensors.append(fault(tensors[-1]))
        blamed = []
        try:
            graphdbg.guard(tf.Session(), dump_root=tmp_path).run(tf.reduce_sum(tensors[-1]))
        except graphdbg.NumericsError as error:
            blamed = [
                each["origin"]["node"] for each in (error.details, *error.details["other_origins"])
            ]
    assert blamed == ["fault"] * bool(fault)


def poisoned_at_the_second_run(engine, stand_in):
    x = engine.placeholder(engine.float32, [], name="x")
    w = engine.Variable(1.0, name="w")
    update = engine.assign_add(w, engine.log(x, name="log"))
    loss = engine.multiply(w, 2.0, name="loss")
    session = stand_in(started(engine))
    for fetch, value in [(update, 2), (update, -1), (update, 3), (x + 1, 1), (loss, 1)]:
        session.run(fetch, {x: value})


def test_the_walk_goes_through_a_variable_into_the_run_that_wrote_it(engine, tmp_path):
    poisoned_at_the_second_run(engine, lambda session: graphdbg.record(session, tmp_path))
    dump = graphdbg.open_dump(tmp_path)
    lines = rows(ask(dump.latest, "why", dump=dump))
    assert lines[0] == "loss:0 is nan in run #5" and "Origin log (Log, run #2)" in lines
    path = next(line for line in lines if line.startswith("Path"))
    assert "w in run #3" in path and "w in run #5" in path and path.endswith("loss")


def test_without_that_run_it_says_so(mini, tmp_path):
    poisoned_at_the_second_run(mini, lambda session: graphdbg.record(session, tmp_path, runs=[5]))
    assert "already held NaN when run #5 began" in ask(graphdbg.open_dump(tmp_path).latest, "why")


def test_a_check_that_raised_is_a_symptom(tf, tmp_path):
    x = tf.placeholder(tf.float32)
    with pytest.raises(tf.errors.InvalidArgumentError):
        recorded(tf.Session(), tmp_path, tf.check_numerics(tf.log(x) * 2, "bad"), {x: -1})
    assert "Origin Log (Log)" in rows(ask(graphdbg.open_dump(tmp_path).latest, "why"))


def test_a_fed_mask_ranks_after_a_real_fault(mini, tmp_path):
    x, mask = mini.placeholder(mini.float32), mini.placeholder(mini.float32, name="mask")
    y = mini.nn.softmax(mini.exp(x) + mask)
    _, run = recorded(mini.Session(), tmp_path, y, {x: [99, 1], mask: [0, -np.inf]})
    assert next(row for row in rows(ask(run, "why")) if "Origin" in row) == "Origin Exp (Exp)"


def test_the_loss_goes_by_that_name(engine):
    x = engine.placeholder(engine.float32, [2], name="x")
    w = engine.Variable(1.0, name="w")
    loss = -engine.reduce_sum(engine.log(x * w))
    train = engine.train.GradientDescentOptimizer(0.1).minimize(loss)
    with pytest.raises(graphdbg.NumericsError) as caught:
        graphdbg.guard(started(engine)).run([loss, train], {x: [0, 1]})
    error = caught.value
    assert error.report.startswith("loss is inf in run #1")
    assert graphdbg.open_dump(error.dump_path).latest.tensor("loss") == float("inf")


def error_of(made, feeds):
    with pytest.raises(graphdbg.NumericsError) as caught:
        graphdbg.guard(tf.Session()).run(made, feeds)
    return caught.value


@pytest.mark.parametrize(("then", "others"), [(tf.exp, []), (tf.identity, ["Log"])])
def test_an_infinity_beside_a_nan_is_a_fault_only_if_it_would_last(mini, then, others):
    x = tf.placeholder(tf.float32, [], name="x")
    answer = error_of(then(tf.sqrt(x) + tf.log(x + 1)), {x: -1}).details
    found = [each["origin"]["node"] for each in (answer, *answer["other_origins"])]
    assert found == ["Sqrt", *others]


def test_the_square_of_zeros_is_no_empty_mask(mini):
    x = tf.placeholder(tf.float32, [2], name="x")
    links = error_of(1 / tf.reduce_sum(x * x), {x: [0, 0]}).details["because"]
    assert [x["what"] for x in links] == ["Sum is 0, as are all 2 elements that it is made of"]


def test_a_path_names_a_long_scope_once(mini):
    x, scope = tf.placeholder(tf.float32, [], name="x"), "solver/while/body/cond/branch_1/step"
    with tf.name_scope(scope):
        made = tf.exp(tf.log(x))
    assert f"Path    {scope}/Log > .../Exp\n" in error_of(made, {x: -1}).report
