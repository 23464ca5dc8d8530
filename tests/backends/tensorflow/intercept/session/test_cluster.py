import pytest

import graphdbg
from tests.support import ask, reserved_port, rows


def check_across(tf, session, root, first, second):
    with tf.device(first):
        w = tf.Variable([4.0, 1.0], name="w")
        logs = tf.log(w - 2, name="log")
    with tf.device(second):
        loss = tf.reduce_sum(
            tf.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, v * 2), [0, logs])[1],
            name="loss",
        )
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    session.run(w.initializer)
    graphdbg.record(session, root).run([loss, step])
    run = graphdbg.open_dump(root).latest
    listed = rows(ask(run, "lt -n (w|log|loss)$"))[2:]
    assert [row.split()[-2:] for row in listed] == [
        [first, "w:0"],
        [first, "log:0"],
        [second, "loss:0"],
    ]
    assert "Origin log (Log)" in rows(ask(run, "why"))
    session.run(w.initializer)
    with pytest.raises(graphdbg.NumericsError, match="log of a negative number"):
        graphdbg.guard(session, dump_root=root).run([loss, step])


def test_two_devices(tf, tmp_path):
    session = tf.Session(config=tf.ConfigProto(device_count={"CPU": 2}))
    check_across(tf, session, tmp_path, "/device:CPU:0", "/device:CPU:1")


def test_a_parameter_server_and_a_worker(tf, tmp_path):
    with reserved_port() as first, reserved_port() as second:
        jobs = {"ps": [f"127.0.0.1:{first}"], "worker": [f"127.0.0.1:{second}"]}
        _server, worker = (tf.train.Server(jobs, job_name=job) for job in jobs)
    check_across(tf, tf.Session(worker.target), tmp_path, "/job:ps/task:0", "/job:worker/task:0")
