"""The last eager step of a worker, which no later step ends."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

import graphdbg


def slope(at):
    x = tf.constant(at)
    with tf.GradientTape() as tape:
        tape.watch(x)
        root = tf.sqrt(x)
    return float(tape.gradient(root, x))


@pytest.mark.parametrize("at", [0.0, 1.0])
def test_a_thread(at, monkeypatch):
    class Worker(threading.Thread):
        def run(self):
            slope(at)

    errors = []
    monkeypatch.setattr(threading, "excepthook", lambda each: errors.append(each.exc_type))
    with graphdbg.guard():
        worker = Worker()
        worker.start()
        worker.join()
    assert errors == [graphdbg.NumericsError] * (not at) and "run" not in vars(worker)


def test_a_task_of_a_pool():
    with ThreadPoolExecutor(1) as pool, graphdbg.guard():
        assert pool.submit(slope, at=1.0).result() == 0.5
        assert "tf.sqrt" in pool.submit(slope, 0.0).exception().report
        assert isinstance(pool.submit(slope, "text").exception(), Exception)


def test_a_thread_that_began_before_the_watching_is_said_to_be_unchecked(capsys):
    may_begin = threading.Event()
    worker = threading.Thread(
        target=lambda: may_begin.wait() and slope(0.0), name="early", daemon=True
    )
    worker.start()
    with graphdbg.guard():
        may_begin.set()
        worker.join()
    assert "the thread early went unchecked" in capsys.readouterr().err
