"""One fault is one origin, although the values travel through tensor arrays."""

import pytest

import graphdbg


def mapped(tf, body, rows):
    return tf.map_fn(body, rows)


def scanned(tf, body, rows):
    return tf.scan(lambda total, row: total + body(row), rows, tf.zeros([2]))


def mapped_twice(tf, body, rows):
    return tf.map_fn(lambda row: tf.map_fn(body, row), rows)


def mapped_in_a_loop(tf, body, rows):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, tf.map_fn(body, x)), [0, rows])[1]


def mapped_in_a_branch(tf, body, rows):
    return tf.cond(rows[0, 0] > 0, lambda: tf.map_fn(body, rows), lambda: rows)


def split_and_joined(tf, body, rows):
    array = tf.TensorArray(tf.float32, 2).split(body(rows), [1, 1])
    return array.concat()


def read_twice(tf, body, rows):
    array = tf.TensorArray(tf.float32, 2, clear_after_read=False).unstack(rows)
    return body(array.read(1)) + array.read(1) + array.stack()


@pytest.mark.parametrize(
    "through",
    [
        mapped,
        scanned,
        mapped_twice,
        mapped_in_a_loop,
        mapped_in_a_branch,
        split_and_joined,
        read_twice,
    ],
)
def test_only_the_root_is_blamed(tf, control_flow, through):
    def body(value):
        return value + tf.sqrt(value * scale, name="root")

    scale = tf.placeholder(tf.float32, [])
    rows = tf.Variable([[1.0, 2.0], [3.0, 4.0]]) * 1.0
    loss = tf.reduce_mean(tf.square(through(tf, body, rows)))
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    bare, start = tf.Session(), tf.global_variables_initializer()
    session = graphdbg.guard(bare)
    for factor in (-1.0, 0.0):  # a fault in the forward pass, and one in the gradient
        bare.run(start)
        with pytest.raises(graphdbg.NumericsError) as raised:
            session.run([loss, step], {scale: factor})
        details = raised.value.details
        blamed = [each["origin"]["node"] for each in (details, *details["other_origins"])]
        assert all("root" in name for name in blamed), raised.value.report
