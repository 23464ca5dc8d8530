import gc

import pytest

import graphdbg
from graphdbg.backends.shared.stand_in import observer_of
from tests.support import started


@pytest.fixture
def model(tf):
    x = tf.placeholder(tf.float32, name="x")
    return x, tf.add(tf.square(x, name="square"), 1, name="y")


def squares(root):
    return [float(run.tensor("square")) for run in graphdbg.open_dump(root).runs]


@pytest.mark.parametrize("every", [1, 100], ids=["captured", "skipped"])
def test_options_and_run_metadata(tf, model, tmp_path, every):
    x, y = model
    session = graphdbg.record(tf.Session(), tmp_path, every=every)
    session.run(y, {x: 1})
    options, metadata = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), tf.RunMetadata()
    assert session.run(y, {x: 3}, options=options, run_metadata=metadata) == 10
    assert "square" in [node.node_name for node in metadata.step_stats.dev_stats[0].node_stats]
    assert options == tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)


def test_a_timeout_in_the_options_holds(tf, tmp_path):
    item = tf.FIFOQueue(1, tf.float32).dequeue()
    with pytest.raises(tf.errors.DeadlineExceededError):
        graphdbg.record(tf.Session(), tmp_path).run(item, options=tf.RunOptions(timeout_in_ms=50))


def test_partial_run(tf, model, tmp_path, capsys):
    x, y = model
    session = graphdbg.record(tf.Session(), tmp_path)
    assert session.partial_run(session.partial_run_setup([y], [x]), y, {x: 2}) == 5
    assert "partial_run is not checked" in capsys.readouterr().err


def test_private_attributes(tf, tmp_path):
    bare = tf.Session()
    session = graphdbg.record(bare, tmp_path)
    session._mine = 1
    assert (session._session, session._closed, bare._mine) == (bare._session, False, 1)


def test_tensor_handles(tf, model, tmp_path, capsys):
    x, y = model
    session = graphdbg.record(tf.Session(), tmp_path)
    handle = session.run(tf.get_session_handle(y), {x: 1})
    assert session.run(y, {x: handle}) == 5
    assert "TensorHandle is not checked" in capsys.readouterr().err


def test_a_subclass_keeps_its_own_run(tf, model, tmp_path):
    class Doubling(tf.Session):
        def run(self, fetches, feed_dict=None, options=None, run_metadata=None):
            return 2 * super().run(fetches, feed_dict, options, run_metadata)

    x, y = model
    assert graphdbg.record(Doubling(), tmp_path).run(y, {x: 3}) == 20
    assert squares(tmp_path) == [9]


def test_with_inside_the_sessions_own_block(tf, model, tmp_path):
    x, y = model
    with tf.Session() as bare:
        with graphdbg.record(bare, tmp_path):
            y.eval({x: 2})
        gc.collect()
        assert y.eval({x: 3}) == 10
    assert squares(tmp_path) == [4]


def test_a_monitored_session_with_hooks(tf, model, tmp_path):
    x, y = model
    step = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    hooks = [tf.train.FeedFnHook(lambda: {x: 3}), tf.train.StopAtStepHook(2)]
    results = []
    monitored = tf.train.MonitoredTrainingSession(hooks=hooks, checkpoint_dir=str(tmp_path / "c"))
    with graphdbg.record(monitored, tmp_path / "dump") as session:
        assert isinstance(session, tf.train.MonitoredSession)
        while not session.should_stop():
            results.append(session.run([y, step])[0])
    assert results == [10, 10] and squares(tmp_path / "dump") == [9, 9]
    assert tf.train.latest_checkpoint(str(tmp_path / "c")).endswith("-2")


def test_a_callable_made_from_options(tf, model, tmp_path):
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    source = tf.constant(4.0)
    options = CallableOptions(fetch=["y:0"])
    options.tensor_connection.add(from_tensor=source.name, to_tensor="x:0")
    assert graphdbg.record(started(tf), tmp_path)._make_callable_from_options(options)() == [17]
    assert squares(tmp_path) == [16]


@pytest.mark.parametrize("ending", ["close", "evaluation"])
def test_large_optimizer_state_is_checked_when_training_ends(tf, ending):
    loss = tf.reduce_sum(tf.Variable(tf.ones(100_000))) * 1e25
    step = tf.train.AdamOptimizer().minimize(loss)
    with graphdbg.guard():
        session = started(tf)
        session.run(step)
        with pytest.raises(graphdbg.NumericsError, match="the update overflows"):
            session.close() if ending == "close" else session.run(tf.no_op())


def test_many_variables_are_checked_before_the_next_run_can_save_them(tf, tmp_path):
    x, weights = tf.placeholder(tf.float32), [tf.Variable(1.0) for _ in range(50)]
    step = tf.train.GradientDescentOptimizer(0.01).minimize(tf.sqrt(tf.add_n(weights) * x))
    saver, session = tf.train.Saver(), graphdbg.guard(started(tf))
    for value in (1, 1, 0):
        session.run(step, {x: value})
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)in run #3.*gradient of Sqrt"):
        saver.save(session, str(tmp_path / "model"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_random", [False, True])
def test_a_watch_under_guard_switches_off_no_rewrite(tf, is_random):
    x, weight = tf.placeholder(tf.float32, [1, 2]), tf.Variable(1.0)
    logits = x * weight + (tf.random_uniform([]) if is_random else 0)
    y = tf.reduce_sum(tf.log(tf.nn.softmax(logits, name="chances")))
    with tf.control_dependencies([y]):
        shrink = weight.assign(0.0)
    session = graphdbg.guard(started(tf), watch=["chances"])
    assert session.run([y, shrink], {x: [[-200, 100]]})[0] == pytest.approx(-300)
    (point,) = observer_of(session)._watches.history.series("chances:0", has_spread=True).points
    assert (point.spread.min, point.spread.max) == (0, 1)
