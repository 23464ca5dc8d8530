"""Values that are recomputed: for a capture, or with one tensor replaced."""

import numpy as np
import pytest

import graphdbg
from graphdbg.backends.tensorflow.graph import op_types
from tests.support import recorded, run_python, started


def injected(session, capsys, command, *arguments):
    graphdbg.wrap(session, ui="plain", commands=["run", command]).run(*arguments)
    return " ".join(capsys.readouterr().out.partition(command)[2].split())


def test_ops_that_become_views_of_a_ref_variable_show_the_old_value(tf, tmp_path):
    w = tf.Variable([[1.0, 2.0]], use_resource=False)
    nothing = [[0, 0], [0, 0]]
    views = [
        w**1,
        tf.reverse(w, [0]),
        tf.guarantee_const(w),
        tf.where_v2(True, w, w * 3),
        tf.where([[True, True]], w, w * 3),
        tf.pad(w, nothing, "REFLECT"),
        tf.pad(w, nothing, constant_values=3),
        tf.raw_ops.ConjugateTranspose(x=w, perm=[0, 1]),
    ]
    with tf.control_dependencies(views):
        update = tf.assign_add(w, [[10, 10]]).op
    _, run = recorded(started(tf), tmp_path, update)
    assert [run.tensor(view.name).tolist() for view in views] == [[[1, 2]]] * len(views)


def test_a_loop_over_no_rows_inside_a_branch(tf, control_flow, tmp_path):
    x = tf.placeholder(tf.float32, [None, 3])
    y = tf.cond(tf.size(x) < 9, lambda: tf.exp(tf.map_fn(tf.sin, x), name="exp"), lambda: x)
    _, run = recorded(tf.Session(), tmp_path, y, {x: np.zeros([0, 3])})
    assert run.tensor("cond/exp").shape == (0, 3)


def test_inject_keeps_a_fed_output_of_an_op_that_runs(tf, capsys):
    x = tf.placeholder(tf.float32, [2], name="x")
    first, second = tf.unstack(x)
    total = tf.add(first, second, name="total")
    text = injected(tf.Session(), capsys, "inject x [5, 7]", total, {x: [1, 2], first: 100})
    assert "102.0 107.0 5 total:0" in text


def test_inject_says_when_a_check_would_fail(tf, control_flow, capsys):
    x = tf.placeholder(tf.float32, [], name="x")
    y = tf.cond(x < 9, lambda: tf.check_numerics(tf.log(x), "log", name="check"), lambda: x)
    assert "fails at cond/check" in injected(tf.Session(), capsys, "inject x -1", y, {x: 1})


def test_inject_says_where_the_change_cannot_pass(tf, capsys):
    x = tf.placeholder(tf.float32, [], name="x")
    y = tf.py_func(np.sqrt, [x * 2], tf.float32, name="outside") + 1
    assert "change stops at outside" in injected(tf.Session(), capsys, "inject x 8", y, {x: 2})


def test_a_broken_graph_does_not_make_variables_look_uninitialized(tf, tmp_path):
    w = tf.Variable(2.0, name="w")
    y = tf.while_loop(lambda v: v < 9, lambda v: v * w, [1.0])
    session = started(tf)
    gradients = tf.gradients(y, w)  # rewrites a loop that the session has already taken in
    with pytest.raises(tf.errors.InvalidArgumentError):
        recorded(session, tmp_path, gradients)
    assert graphdbg.open_dump(tmp_path).latest.record("w").missing == "lost with the failed run"


def typed(tf, fetches, feeds, capsys, *commands):
    graphdbg.wrap(tf.Session(), commands=["run", *commands]).run(fetches, feeds)
    return "".join(capsys.readouterr())


def test_inject_and_eval_go_by_iteration(tf, control_flow, capsys):
    x = tf.placeholder(tf.float32, [])
    _, y = tf.while_loop(lambda i, _: i < 5, lambda i, a: (i + 1, tf.log(a, name="log")), (0, x))
    same = typed(tf, y, {x: 10}, capsys, "inject while/log `while/log`")
    assert "0 tensors changed" in same and "Cured" not in same
    assert "Cured" in typed(tf, y, {x: 10}, capsys, "inject while/log np.nan_to_num(`while/log`)")
    assert "ran 5 times. Choose one" in typed(tf, y, {x: 10}, capsys, "eval `while/log`")
    assert "leave out the number" in typed(tf, y, {x: 10}, capsys, "inject while/log[3] 0")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_inject_says_that_it_stops_at_a_shuffle(tf, dtype, capsys):
    x = tf.placeholder(dtype, [2])
    y = tf.random_shuffle(tf.multiply(x, 2, "a")) + 1
    assert "The change stops at RandomShuffle" in typed(tf, y, {x: [1, 1]}, capsys, "inject a 7")


def test_inject_does_not_blame_a_shuffle_for_the_values_that_it_had(tf, capsys):
    x = tf.placeholder(tf.float32, [2], name="x")
    text = typed(tf, tf.random_shuffle(tf.log(x)), {x: [-1, 1]}, capsys, "inject x 7")
    assert "came from the real run" in text and "Cured" not in text


def test_a_random_op_that_is_not_marked_stateful_shows_its_real_draw(tf):
    x = tf.placeholder(tf.float32, [1, 30, 30, 1])
    pooled = tf.nn.fractional_max_pool(x, [1, 1.4, 1.4, 1])[0]
    results = []
    with pytest.raises(graphdbg.NumericsError) as raised:
        keep = tf.py_func(
            lambda value: results.append(value.copy()) or np.float32(0), [pooled], tf.float32
        )
        graphdbg.guard(tf.Session()).run(1 / keep, {x: np.arange(900).reshape(1, 30, 30, 1)})
    run = graphdbg.open_dump(raised.value.dump_path).latest
    assert (run.tensor(pooled.name) == results[0]).all()


def test_watch_after_a_timed_run_finds_its_tensor(tf, capsys):
    x = tf.placeholder(tf.float32, [])
    graphdbg.wrap(tf.Session(), commands=["run -p", "watch log"]).run(tf.log(x, "log"), {x: 1})
    assert "It matches 1 tensor" in capsys.readouterr().out


def test_a_replay_starts_its_runtime_with_the_sessions_gpu_options(tmp_path):
    program = """
        import graphdbg, tensorflow.compat.v1 as tf
        from tensorflow.python.eager import context
        with tf.Graph().as_default():
            options = tf.GPUOptions(per_process_gpu_memory_fraction=0.25, allow_growth=True)
            session = tf.Session(config=tf.ConfigProto(gpu_options=options))
            graphdbg.guard(session, on_fault="warn").run(tf.log(0.0))
        found = context.context().config.gpu_options
        print(found.per_process_gpu_memory_fraction, found.allow_growth)
    """
    assert run_python(tmp_path, program, preload="tensorflow").stdout == "0.25 True\n"


def test_the_scratch_space_of_a_cudnn_kernel_is_no_value(tf):
    given = [tf.placeholder(tf.float32, shape) for shape in [(1, 1, 1)] * 3 + [(16,)]]
    op = tf.raw_ops.CudnnRNN(
        **dict(zip(("input", "input_h", "input_c", "params"), given, strict=True))
    )[0].op
    assert [op_types.is_opaque(op, slot, "float32") for slot in range(4)] == [False] * 3 + [True]
