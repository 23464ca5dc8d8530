import numpy as np
import pytest

import graphdbg
from graphdbg.backends.tensorflow import private
from graphdbg.model.run import Missing
from tests.support import next_line, recorded, started


@pytest.fixture(params=[True, False], ids=["resource", "ref"])
def resource(request):
    return request.param


def test_a_variable_shows_what_the_run_read_and_the_update_what_it_wrote(tf, tmp_path, resource):
    w = tf.Variable([1.0, 2.0], name="w", use_resource=resource)
    flat = tf.reshape(w, [2, 1], name="view")
    train = tf.train.GradientDescentOptimizer(0.25).minimize(tf.reduce_sum(flat * flat))
    session = started(tf)
    _, run = recorded(session, tmp_path, train)
    assert run.tensor("w").tolist() == [1, 2]
    assert run.tensor("view").tolist() == [[1], [2]]
    assert run.value(run.writes["w"][-1]).tolist() == session.run(w).tolist() == [0.5, 1]


def test_each_of_two_updates_shows_its_own_result(tf, tmp_path, resource):
    counter = tf.Variable(1.0, name="counter", use_resource=resource)
    first = tf.assign_add(counter, 1.0)
    with tf.control_dependencies([first]):
        between = tf.multiply(counter.read_value(), 1.5, name="between")
    with tf.control_dependencies([between]):
        second = tf.assign_add(counter, 10.0)
    result, run = recorded(started(tf), tmp_path, second)
    assert (result, run.tensor("counter"), run.tensor("between")) == (12, 1, 3)
    assert [float(run.value(each)) for each in run.writes["counter"]] == [2, 12]


def test_the_initializer_can_run_under_capture(tf, tmp_path, resource):
    w = tf.Variable([3.0], name="w", use_resource=resource)
    session = tf.Session()
    _, run = recorded(session, tmp_path, tf.global_variables_initializer())
    assert session.run(w) == run.value(run.writes["w"][0]) == [3]


def test_a_fed_intermediate_cuts_off_what_is_behind_it(tf, tmp_path):
    hidden = tf.multiply(tf.placeholder(tf.float32, name="never_fed"), 2, name="hidden")
    result, run = recorded(tf.Session(), tmp_path, hidden + 1, {hidden: 4})
    assert (result, run.tensor("hidden"), run.feeds["hidden:0"]) == (5, 4, 4)
    assert "never_fed" not in run.graph.nodes


def test_every_output_of_an_op(tf, tmp_path):
    values, _ = tf.nn.top_k([1.0, 5.0, 3.0], 2, name="top")
    _, run = recorded(tf.Session(), tmp_path, values)
    assert (run.tensor("top:0").tolist(), run.tensor("top:1").tolist()) == ([5, 3], [1, 2])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "complex128", "int8", "bool"])
def test_dtypes_survive_the_dump(tf, tmp_path, dtype):
    x = tf.placeholder(tf.float32, [2])
    result, run = recorded(tf.Session(), tmp_path, tf.cast(x, dtype, name="y"), {x: [0, 3]})
    assert run.tensor("y").dtype == result.dtype
    assert run.tensor("y").tobytes() == result.tobytes()


def test_strings(tf, tmp_path):
    x = tf.placeholder(tf.string, name="x")
    joined = tf.strings.reduce_join(x, name="joined") + b"\0"
    result, run = recorded(tf.Session(), tmp_path, joined, {x: ["损", "a"]})
    assert result == run.tensor(joined.name)[()] == "损a\0".encode()


def test_quantized_values(tf, tmp_path):
    x = tf.placeholder(tf.float32, [2])
    quantized = tf.quantize(x, 0.0, 255.0, tf.quint8, name="q")[0]
    _, run = recorded(tf.Session(), tmp_path, quantized, {x: [1, 7]})
    assert run.tensor("q:0").tolist() == [1, 7]


def test_sparse_feeds_and_fetches(tf, tmp_path):
    x = tf.sparse_placeholder(tf.float32, name="x")
    value = tf.SparseTensorValue([[0, 1]], [2.0], [2, 2])
    result, run = recorded(tf.Session(), tmp_path, x * 3, {x: value})
    assert isinstance(result, tf.SparseTensorValue) and result.values == [6]
    assert run.tensor("x/values") == [2]


def test_a_dataset_gives_each_element_once_and_its_end_passes_through(tf, tmp_path, capsys):
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.range(3)).get_next(name="batch")
    session = graphdbg.wrap(tf.Session(), commands=["run", "run -f has_inf_or_nan"])
    assert [session.run(batch * 2) for _ in range(3)] == [0, 2, 4]
    with pytest.raises(tf.errors.OutOfRangeError):
        session.run(batch)
    output = capsys.readouterr().out
    assert Missing.HANDLE in output and "--- error" not in output
    session.close()


def test_a_queue_with_runner_threads(tf, tmp_path):
    item = tf.train.range_input_producer(5, num_epochs=1, shuffle=False).dequeue(name="item")
    session = tf.Session()
    session.run(tf.local_variables_initializer())
    session = graphdbg.record(session, tmp_path)
    coordinator = tf.train.Coordinator()
    threads = tf.train.start_queue_runners(session, coordinator)
    assert [session.run(item) for _ in range(5)] == [0, 1, 2, 3, 4]
    coordinator.request_stop()
    coordinator.join(threads)
    runs = [run for run in graphdbg.open_dump(tmp_path).runs if "item" in run.graph.nodes]
    assert [run.tensor("item") for run in runs] == [0, 1, 2, 3, 4]


def test_saver_and_summaries(tf, tmp_path, resource):
    w = tf.Variable(2.0, name="w", use_resource=resource)
    summary = tf.summary.scalar("twice", w * 2)
    saver = tf.train.Saver()
    path = saver.save(graphdbg.record(started(tf), tmp_path / "a"), str(tmp_path / "model"))
    session = graphdbg.record(tf.Session(), tmp_path / "b")
    saver.restore(session, path)
    assert tf.Summary.FromString(session.run(summary)).value[0].simple_value == 4


@pytest.mark.parametrize("stateful", [True, False])
def test_a_python_function_runs_once_even_beside_a_loop(tf, tmp_path, stateful):
    calls = []
    x = tf.py_func(lambda: calls.append(1) or np.float32(3), [], tf.float32, stateful=stateful)
    y = tf.while_loop(lambda v: v < 20, lambda v: [v * 2], [tf.reshape(x, [])])
    result, _ = recorded(tf.Session(), tmp_path, y)
    assert (np.squeeze(result), calls) == (24, [1])


def test_seeded_random_numbers_are_those_of_the_bare_session(tf, tmp_path):
    noise = tf.random_normal([3], seed=1) * 2
    bare, watched = tf.Session(), graphdbg.record(tf.Session(), tmp_path, every=2)
    for _ in range(4):
        assert bare.run(noise).tolist() == watched.run(noise).tolist()


def test_batch_norm_scratch_outputs_are_not_shown_as_values(tf, tmp_path):
    x = tf.placeholder(tf.float32, [2, 2, 2, 3])
    y = tf.nn.fused_batch_norm(x, tf.ones(3), tf.zeros(3), name="bn")[0]
    _, run = recorded(tf.Session(), tmp_path, tf.gradients(y, x), {x: np.ones((2, 2, 2, 3))})
    assert run.record("bn:5").missing and not run.non_finite


def test_capture_works_through_the_public_run_alone(tf, tmp_path, monkeypatch):
    monkeypatch.delattr(private.BaseSession, "_make_callable_from_options")
    x = tf.placeholder(tf.float32)
    w = tf.Variable(3.0, name="w", use_resource=False)
    result, run = recorded(started(tf), tmp_path, tf.square(x, name="s") * w, {x: 2})
    assert (result, run.tensor("s"), run.tensor("w")) == (12, 4, 3)


def test_a_gradient_takes_the_line_of_its_forward_op(tf, tmp_path):
    x = tf.placeholder(tf.float32)
    line = next_line()
    y = tf.sqrt(x, name="root")
    _, run = recorded(tf.Session(), tmp_path, tf.gradients(y, x), {x: 4})
    assert run.node("gradients/root_grad/SqrtGrad").location.line == line


def test_results_share_no_memory_with_a_variable(tf, tmp_path, resource):
    w = tf.Variable([1.0, 2.0], use_resource=resource)
    bare = started(tf)
    session = graphdbg.record(bare, tmp_path)
    session.run(w)[0] = 99
    held = session.run(w)
    session.run(tf.assign_add(w, [1.0, 1.0]))
    assert (held.tolist(), bare.run(w).tolist()) == ([1, 2], [2, 3])
