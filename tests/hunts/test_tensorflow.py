"""Hunts through what only TensorFlow has."""

import numpy as np
import tensorflow

from tests.hunts.judge import hunts_in, judge
from tests.hunts.test_sessions import run, train
from tests.support import started


def hunt_acos_of_a_rounded_cosine(guard, tf):
    x = tf.placeholder(tf.float32)
    angle = tf.acos(x)  # origin: outside its domain [-1, 1]
    run(guard, tf, angle, x, 1.0000001)


def hunt_mean_of_an_empty_selection(guard, tf):
    x = tf.placeholder(tf.float32, [2])
    mean = tf.reduce_mean(tf.boolean_mask(x, x > 5))  # origin: mean of no elements
    run(guard, tf, mean, x, [1, 2])


def hunt_an_op_that_is_not_in_the_table(guard, tf):
    x = tf.placeholder(tf.float32)
    y = tf.lgamma(x)  # origin: Lgamma made an infinity from finite inputs
    run(guard, tf, y, x, -1)


def hunt_adams_epsilon_in_half_precision(guard, tf):
    loss = tf.reduce_sum(tf.Variable(np.float16([1, 1])) * np.float16([1, 0]))
    step = tf.train.AdamOptimizer().minimize(loss)  # origin: epsilon is lost in float16
    guard(started(tf)).run(step)


def hunt_a_ref_variable(guard, tf):
    x = tf.Variable([0.1, 1.0], use_resource=False)
    logs = tf.log(x)  # origin: log of a negative number
    loss = tf.reduce_sum(logs)
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    session = guard(started(tf))
    for _ in range(2):
        session.run([loss, step])


def hunt_a_zero_in_a_dataset(guard, tf):
    batches = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices([2.0, 0.0, 3.0]))
    y = tf.rsqrt(batches.get_next())  # origin: square root of zero
    session = guard(tf.Session())
    session.run(y)
    session.run(y)


def hunt_a_nan_out_of_a_dataset(guard, tf):
    batches = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors([1.0, np.nan]))
    batch = batches.get_next()  # origin: brought NaN into the graph in sample 1
    guard(tf.Session()).run(batch * 2)


def hunt_an_embedding_row(guard, tf):
    table = tf.Variable([[1.0], [0.0]])
    norms = tf.sqrt(tf.nn.embedding_lookup(table, [0, 1]))  # origin: gradient of Sqrt
    train(guard, tf, tf.reduce_sum(norms), tf.train.AdamOptimizer())


def hunt_a_row_of_a_table_too_large_to_check_whole(guard, tf):
    table, row = tf.Variable(tf.zeros([4200, 1000])), tf.placeholder(tf.int32, [1])
    rows = tf.nn.embedding_lookup(table, row + 1) + tf.cast(row, tf.float32)
    norms = tf.sqrt(rows)  # origin: gradient of Sqrt
    step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(norms))
    session = guard(started(tf))
    for number in (1, 0, 2):
        session.run(step, {row: [number]})


def hunt_inside_a_branch(guard, tf):
    def shrink():
        return tf.sqrt(x * w)  # origin: square root of a negative number

    x, w = tf.placeholder(tf.float32, []), tf.Variable(-1.0)
    run(guard, tf, tf.cond(x > 0, shrink, lambda: tf.log(-x)), x, 2)


def hunt_the_gradient_inside_a_loop(guard, tf):
    def body(i, total):
        root = tf.sqrt(w - tf.cast(i, tf.float32))  # origin: gradient of Sqrt
        return i + 1, total + root

    w = tf.Variable(2.0)
    train(guard, tf, tf.while_loop(lambda i, _: i < 3, body, [0, 0.0])[1])


def hunt_through_a_tensor_array(guard, tf):
    def each(value):
        return tf.log(value)  # origin: log of zero

    x = tf.placeholder(tf.float32, [3])
    run(guard, tf, tf.reduce_sum(tf.map_fn(each, x)), x, [1, 0, 2])


def hunt_random_numbers_inside_a_loop(guard, tf):
    def body(i, total):
        return i + 1, total + tf.log(tf.random_normal([9]))  # origin: log of a negative number

    guard(tf.Session()).run(tf.while_loop(lambda i, _: i < 5, body, [0, tf.zeros([9])]))


def hunt_inside_a_function(guard, tf):
    @tensorflow.function
    def scale(value):
        return value / (w - 1)  # origin: division by zero

    w, x = tf.Variable(1.0), tf.placeholder(tf.float32)
    run(guard, tf, scale(x) + 1, x, 2)


def hunt_the_gradient_of_a_function(guard, tf):
    @tensorflow.function
    def length(value):
        squares = tf.reduce_sum(value * value)
        return tf.sqrt(squares)  # origin: gradient of Sqrt

    train(guard, tf, length(tf.Variable([0.0, 0.0]) * 2))


def hunt_a_gradient_tape_inside_a_function(guard, tf):
    @tensorflow.function
    def step():
        with tensorflow.GradientTape() as tape:
            doubled = w * 2
            logs = tf.log(doubled)  # origin: gradient of Log
            loss = tf.reduce_sum(tf.where(w > 0, logs, w))
        return w.assign_sub(tape.gradient(loss, w))

    w = tf.Variable([1.0, 0.0])
    guard(started(tf)).run(step())


def hunt_a_gradient_written_by_the_user(guard, tf):
    @tf.custom_gradient
    def straight_through(value):
        def gradient(upstream):
            return upstream / value  # origin: division by zero

        return tf.round(value), gradient

    train(guard, tf, straight_through(tf.Variable(0.0) * 2))


def hunt_a_branch_in_a_loop_under_a_gradient(guard, tf):
    def late():
        return tf.sqrt(w)  # origin: gradient of Sqrt

    def body(i, total):
        return i + 1, total + tf.cond(i > 1, late, lambda: w * 2)

    w = tf.Variable(0.0)
    train(guard, tf, tf.while_loop(lambda i, _: i < 3, body, [0, 0.0])[1])


def hunt_dropout_inside_a_function(guard, tf):
    @tensorflow.function
    def layer(value):
        return tf.log(tf.nn.dropout(value, rate=0.5))  # origin: log of zero

    x = tf.placeholder(tf.float32, [64])
    run(guard, tf, tf.reduce_sum(layer(x * 2)), x, np.ones(64))


def hunt_healthy_beam_search(guard, tf):
    def body(i, scores):
        return i + 1, tf.nn.top_k(tf.reshape(scores[:, None] + tf.nn.log_softmax(x), [6]), 2)[0]

    x, start = tf.placeholder(tf.float32, [1, 3]), tf.one_hot(0, 2, 0.0, -np.inf)
    run(guard, tf, [start, tf.while_loop(lambda i, _: i < 2, body, [0, start])], x, [[1, 2, 3]])


def hunt_healthy_loss_scaling_that_skips_a_step(guard, tf):
    half = tf.cast(tf.Variable([1.0, 2.0]), tf.float16)
    scaled = tf.mixed_precision.MixedPrecisionLossScaleOptimizer(
        tf.train.AdamOptimizer(), "dynamic"
    )
    train(guard, tf, tf.cast(tf.reduce_sum(half * half * 100), tf.float32), scaled)


def hunt_a_nan_that_gather_leaves_behind(guard, tf):
    x = tf.placeholder(tf.float32, [2])
    innocent = tf.sqrt(-x)
    guilty = tf.log(x - 2)  # origin: log of a negative number
    run(guard, tf, tf.gather(tf.stack([innocent, guilty]), 1), x, [1, 3])


def hunt_healthy_log_of_softmax_that_the_runtime_rewrites(guard, tf):
    x = tf.placeholder(tf.float32, [2])
    run(guard, tf, tf.log(tf.nn.softmax(x)) * 2, x, [-200, 100])


def hunt_healthy_nan_in_the_untaken_branch(guard, tf):
    x = tf.placeholder(tf.float32, [])
    run(guard, tf, tf.cond(x > 0, lambda: tf.log(x), lambda: x), x, -1)


@hunts_in(globals())
def test_hunt(hunt, tf, control_flow, tmp_path):
    judge(hunt, tmp_path, tf)
