"""The files in which debug watches keep what stateful ops make inside loops."""

import gc
import math

import pytest

import graphdbg
from graphdbg.backends.tensorflow.graph.instructions import OpRole
from graphdbg.backends.tensorflow.graph.reading import read_program
from graphdbg.backends.tensorflow.intercept.session import debug_watches
from tests.support import run_python, started


def noisy_loop(tf, start, name="loop"):
    def body(i, value):
        return i + 1, value * tf.identity(tf.random_uniform([], 1, 2), name="draw")

    return tf.while_loop(lambda i, _: i < 5, body, [0, start], name=name)[1]


def fits_in_memory(tf, *fetches):
    program = read_program(tf.get_default_graph(), fetches, (), (), {})
    taped = [each for each in program if each.role is OpRole.EXTERNAL]
    assert taped
    return debug_watches.fits_in_memory(program, taped)


def entries_in_memory(tf):
    return sum(len(tf.io.gfile.glob("ram://graphdbg" + "/*" * depth)) for depth in range(1, 12))


def test_only_a_loop_that_is_kept_for_its_gradient_is_taped_in_memory(tf, control_flow):
    x = tf.constant(1.0)
    y = noisy_loop(tf, x)
    gradient = tf.gradients(y, x)[0]
    assert fits_in_memory(tf, y, gradient) and not fits_in_memory(tf, y)
    assert not fits_in_memory(tf, gradient, noisy_loop(tf, x, "sampling"))


def test_a_loop_over_training_steps_is_taped_on_the_disk(tf, control_flow):
    def step(i, weight):
        loss = tf.square(weight * tf.random_uniform([]))
        return i + 1, weight - tf.gradients(loss, weight)[0]

    assert not fits_in_memory(tf, tf.while_loop(lambda i, _: i < 5, step, [0, 1.0])[1])


def test_the_draws_of_loops_with_like_names_are_those_of_each_run(tf, control_flow, tmp_path):
    x = tf.Variable(1.0)
    first = noisy_loop(tf, x, "loop_1")
    second = noisy_loop(tf, first, "loop")
    fetches, session = [first, second, tf.gradients(second, x)[0]], started(tf)
    recorder = graphdbg.record(session, tmp_path)
    for _ in range(3):
        middle, end, _ = recorder.run(fetches)
        run = graphdbg.open_dump(tmp_path).latest
        for name, factor in (("loop_1", middle), ("loop", end / middle)):
            draws = [float(run.value(each)) for each in run.executions(f"{name}/draw")]
            assert len(draws) == 5 and math.prod(draws) == pytest.approx(factor, 1e-5)
        assert not run.notes


def test_a_tape_in_memory_holds_one_run_and_goes_with_its_guard(tf, control_flow):
    x = tf.Variable(1.0)
    gradient = tf.gradients(noisy_loop(tf, noisy_loop(tf, x, "loop_1")), x)[0]
    gc.collect()
    before, guarded, counts = entries_in_memory(tf), graphdbg.guard(started(tf)), []
    for _ in range(100):
        guarded.run(gradient)
        counts.append(entries_in_memory(tf))
    assert before + 10 <= min(counts) and max(counts) == max(counts[:40]) < counts[0] + 40
    guarded.close()
    del guarded
    gc.collect()
    assert entries_in_memory(tf) <= before


def test_a_long_job_outlasts_the_limit_on_watches_and_the_loss_of_its_folder(tmp_path):
    source = """
    import os

    os.environ["TFDBG_DISK_BYTES_LIMIT"] = "20000"
    import graphdbg, tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    x = tf.ones(1000)
    body = lambda i, value: (i + 1, value * tf.random_uniform([1000]))
    y = tf.while_loop(lambda i, _: i < 3, body, [0, x])
    gradient, session = tf.gradients(y[1], x), graphdbg.guard(tf.Session())
    for _ in range(9):
        session.run(gradient)
        found = [x for k in range(12) for x in tf.io.gfile.glob("ram://graphdbg" + "/*" * k)]
        print(sum("RandomUniform" in each for each in found), end="")
        for each in found:
            tf.io.gfile.remove(each)
    """
    assert run_python(tmp_path, source, preload="tensorflow").stdout == "3" * 9
