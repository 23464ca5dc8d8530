import io

import numpy as np
import pytest

import graphdbg as tf_debug
from tests.support import Terminal, python, script, started


@pytest.fixture
def typing(monkeypatch):
    return lambda *lines: monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((False, "readline", "Main"), {}),
        (("curses", "Main", False), {}),
        ((), {"log_usage": False, "ui_type": "curses", "thread_name_filter": "Main"}),
    ],
)
def test_the_argument_orders_of_each_version(mini, tmp_path, typing, arguments, keywords):
    typing("run")
    session = tf_debug.LocalCLIDebugWrapperSession(
        mini.Session(), str(tmp_path), *arguments, **keywords
    )
    with session:
        assert mini.constant(2, name="c").eval() == 2
    assert session.run(mini.constant(3)) == 3
    assert tf_debug.open_dump(tmp_path).latest.tensor("c") == 2


@pytest.mark.parametrize(("ui_type", "full_screen"), [("curses", True), ("readline", False)])
def test_ui_type_selects_the_front_end(tmp_path, ui_type, full_screen):
    source = f"""
        import graphdbg, graphdbg.mini as tf
        graphdbg.LocalCLIDebugWrapperSession(tf.Session(), ui_type={ui_type!r}).run(tf.constant(1))
    """
    with Terminal(script(tmp_path, source), preload="graphdbg") as terminal:
        terminal.expect()
        assert ("F1 help" in terminal.text) == full_screen


@pytest.mark.parametrize(
    "options",
    [
        tf_debug.WatchOptions(node_name_regex_allowlist="keep"),
        tf_debug.WatchOptions(["DebugNanCount"], op_type_regex_whitelist="Neg"),
        ("DebugIdentity", "keep", None),
    ],
)
def test_watch_fn(engine, tmp_path, options):
    x = engine.placeholder(engine.float32)
    y, calls = engine.negative(x, name="keep") + 1, []
    session = tf_debug.DumpingDebugWrapperSession(
        engine.Session(),
        str(tmp_path),
        lambda *call: calls.append(call) or options,
        log_usage=False,
    )
    assert session.run([y], {x: 3}) == [-2] and calls == [([y], {x: 3})]
    (folder,) = tmp_path.glob("run_*")
    assert list(tf_debug.open_dump(folder).latest.by_name) == ["keep:0"]


def test_we_keep_every_value_that_tfdbg_keeps(tf, tmp_path):
    from tensorflow.python import debug as original

    x = tf.placeholder(tf.float32, [1, 2], name="x")
    loss = tf.reduce_sum(tf.tanh(tf.matmul(x, tf.Variable([[1.0], [2.0]]))))
    train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    for name, module in {"theirs": original, "ours": tf_debug}.items():
        module.DumpingDebugWrapperSession(started(tf), str(tmp_path / name)).run(
            train, {x: [[1, 0]]}
        )
    ours = tf_debug.open_dump(tmp_path / "ours").latest
    theirs = original.DebugDumpDir(str(next((tmp_path / "theirs").iterdir())), validate=False)
    shared = [d for d in theirs.dumped_tensor_data if d.tensor_name in ours.by_name]
    values = [(d, d.get_tensor()) for d in shared if isinstance(d.get_tensor(), np.ndarray)]
    assert len(values) >= 4
    for datum, value in values:
        np.testing.assert_allclose(ours.tensor(datum.tensor_name), value, rtol=1e-6)


def test_hooks_under_a_monitored_training_session(tf, tmp_path, typing, capsys):
    step = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    y = tf.log(3.0 - tf.cast(step, tf.float32), name="y")
    typing("run -f mine", "pt y")
    local = tf_debug.LocalCLIDebugHook(ui_type="readline")
    local.add_tensor_filter("mine", lambda datum, tensor: np.isinf(tensor).any())
    for hook in (local, tf_debug.DumpingDebugHook(str(tmp_path), log_usage=False)):
        assert isinstance(hook, tf.train.SessionRunHook)
        with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
            assert [session.run(y) for _ in range(3)] == pytest.approx([np.log(2), 0, -np.inf])
    assert "filter hit: run #3: mine" in capsys.readouterr().out
    assert [run.tensor("y") for run in tf_debug.open_dump(tmp_path).runs][1:] == [0, -np.inf]


def test_both_hooks_at_once(tf, tmp_path, typing, capsys):
    y = tf.constant(1.0, name="y")
    typing("run")
    hooks = [tf_debug.LocalCLIDebugHook(), tf_debug.DumpingDebugHook(str(tmp_path))]
    with tf.train.MonitoredSession(hooks=hooks) as session:
        session.run(y)
    assert "run-end" in capsys.readouterr().out and len(tf_debug.open_dump(tmp_path).runs) == 1


def test_keras_fit_on_a_wrapped_tensorflow_session(tmp_path):
    source = """
        import numpy as np, tensorflow.compat.v1 as tf, tf_keras, graphdbg as tf_debug
        from tf_keras.src import backend
        tf.disable_eager_execution()
        backend.set_session(tf_debug.LocalCLIDebugWrapperSession(tf.Session()))
        layers = tf_keras.layers
        model = tf_keras.Sequential([
            layers.Dense(4, input_shape=[2]), layers.BatchNormalization(), layers.Dropout(0.5),
            layers.Lambda(lambda x: tf.log(x, name="oops")),
        ])
        model.compile("sgd", "mse")
        model.fit(np.random.rand(8, 2), np.ones((8, 4)), batch_size=4, verbose=0)
        print("fitted")
    """
    done = python(script(tmp_path, source), typed="run -f has_inf_or_nan\n", preload="tensorflow")
    assert "lambda/oops:0" in done.stdout.partition("filter hit")[2] and "fitted" in done.stdout


def test_watch_graph_takes_the_old_spellings(tf):
    tf.negative(tf.constant(1.0, name="a"), name="b")
    options, graph = tf.RunOptions(), tf.get_default_graph()
    tf_debug.watch_graph(options, graph, debug_urls="file:///d", node_name_regex_whitelist="a")
    tf_debug.watch_graph_with_blacklists(
        options, graph, debug_urls="file:///d", op_type_regex_blacklist="Const"
    )
    tf_debug.add_debug_tensor_watch(options, "c")
    assert [watch.node_name for watch in options.debug_options.debug_tensor_watch_opts] == list(
        "abc"
    )


@pytest.mark.parametrize("name", ["GrpcDebugHook", "TensorBoardDebugWrapperSession"])
def test_what_is_not_offered_names_its_replacement(name):
    with pytest.raises(NotImplementedError, match=r"graphdbg\.record"):
        getattr(tf_debug, name)("localhost:6064")
