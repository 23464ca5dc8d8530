"""Hunts that run on both TensorFlow and the built-in session."""

import numpy as np

from tests.hunts.judge import hunts_in, judge
from tests.support import started


def train(guard, tf, loss, optimizer=None, feeds=None):
    step = (optimizer or tf.train.GradientDescentOptimizer(0.1)).minimize(loss)
    with guard(started(tf)) as session:
        for _ in range(4):
            session.run(step, feeds)


def run(guard, tf, fetches, x, value):
    guard(started(tf)).run(fetches, {x: value})


def hunt_log_of_a_saturated_sigmoid(guard, tf):
    p = tf.sigmoid(tf.Variable([1.0, 50.0]))
    loss = -tf.log(1 - p)  # origin: log of zero: 1 of 2 elements, first at [1]
    run(guard, tf, tf.reduce_mean(loss), tf.placeholder(tf.float32), 0)


def hunt_constant_column_normalized(guard, tf):
    x = tf.placeholder(tf.float32, [2, 2])
    centred = x - tf.reduce_mean(x, 0)
    y = centred / tf.sqrt(tf.reduce_mean(tf.square(centred), 0))  # origin: (0/0)
    run(guard, tf, y, x, [[1, 5], [2, 5]])


def hunt_fractional_power(guard, tf):
    x = tf.placeholder(tf.float32)
    y = tf.pow(x, 1.7)  # origin: negative number to a fractional power
    run(guard, tf, y, x, [2, -2])


def hunt_naive_softmax(guard, tf):
    x = tf.placeholder(tf.float32)
    grown = tf.exp(x)  # origin: overflow of float32
    run(guard, tf, grown / tf.reduce_sum(grown), x, [1, 100])


def hunt_narrowing_cast(guard, tf):
    x = tf.placeholder(tf.float64)
    y = tf.cast(x, tf.float32)  # origin: cast from float64 overflows float32
    run(guard, tf, y * 2, x, [1e300])


def hunt_fully_masked_row(guard, tf):
    x = tf.placeholder(tf.float32, [2, 2])
    masked = x + tf.constant([[0, -np.inf], [-np.inf, -np.inf]], tf.float32)
    y = tf.nn.softmax(masked)  # origin: fully masked row
    run(guard, tf, y, x, np.ones((2, 2)))


def hunt_mask_by_multiplication(guard, tf):
    x = tf.placeholder(tf.float32)
    penalty = x * -np.inf  # origin: (0 * inf): 1 of 2 elements, first at [1]
    run(guard, tf, penalty, x, [1, 0])


def hunt_difference_of_masks(guard, tf):
    x = tf.placeholder(tf.float32)
    masked = x + tf.constant([0, -np.inf], tf.float32)
    shifted = masked - tf.reduce_min(masked)  # origin: inf - inf
    run(guard, tf, shifted, x, [1, 2])


def hunt_log_guarded_by_where(guard, tf):
    x = tf.Variable([2.0, 0.0])
    logs = tf.log(x)  # origin: the gradient of Log is singular
    train(guard, tf, tf.reduce_sum(tf.where(x > 0, logs, x)))


def hunt_overflow_in_adams_own_state(guard, tf):
    loss = tf.Variable(1.0) * 1e25
    step = tf.train.AdamOptimizer().minimize(loss)  # origin: the update overflows float32
    guard(started(tf)).run(step)


def hunt_bad_sample(guard, tf):
    x = tf.placeholder(tf.float32, [3, 2])  # origin: in sample 2
    loss = tf.reduce_sum(tf.matmul(x, tf.Variable([[1.0], [1.0]])))
    train(guard, tf, loss, feeds={x: [[1, 1], [1, 1], [1, np.inf]]})


def hunt_two_faults_in_one_result(guard, tf):
    x = tf.placeholder(tf.float32)
    a = tf.sqrt(x)  # origin: square root of a negative number
    b = 1 / (x - 4)  # origin: division by zero
    run(guard, tf, tf.reduce_sum(a + b), x, [-1, 4])


def hunt_an_earlier_nan_is_discarded_by_where(guard, tf):
    x = tf.placeholder(tf.float32, [2])
    innocent = tf.sqrt(x)
    guilty = tf.log(x - 9)  # origin: log of a negative number: 1 of 2 elements, first at [0]
    run(guard, tf, tf.where(x < 0, guilty, innocent), x, [-1, 4])


def hunt_an_earlier_nan_is_sliced_away(guard, tf):
    x = tf.placeholder(tf.float32, [2, 2])
    innocent = tf.sqrt(-x)
    guilty = tf.log(x - 2)  # origin: log of a negative number
    rows = tf.transpose(tf.concat([innocent, guilty], 1)) * 2
    run(guard, tf, tf.reduce_sum(rows, 1)[2:], x, [[1, 3], [3, 3]])


def hunt_a_label_on_a_masked_class(guard, tf):
    x = tf.placeholder(tf.float32)
    mask = tf.constant([0, -np.inf], tf.float32)  # origin: the constant holds an infinity
    run(guard, tf, -tf.reduce_sum(x + mask), x, [1, 2])


def hunt_a_fault_that_only_dropout_exposes(guard, tf):
    kept = tf.nn.dropout(tf.ones([2]), keep_prob=0.5, seed=1)
    y = 1 / tf.reduce_sum(kept)  # origin: division by zero
    session = guard(started(tf))
    for _ in range(100):
        session.run(y)


def hunt_weights_that_were_loaded_infinite(guard, tf):
    x = tf.placeholder(tf.float32, [1, 2])
    w = tf.Variable([[np.inf], [1.0]])  # origin: the variable already held an infinity
    run(guard, tf, tf.matmul(x, w), x, [[0, 1]])


def hunt_healthy_masked_logits_as_a_result(guard, tf):
    x = tf.placeholder(tf.float32)
    run(guard, tf, (x + tf.constant([0, -np.inf], tf.float32)) / 2, x, [1, 2])


def hunt_healthy_best_loss_starts_as_inf(guard, tf):
    best, x = tf.Variable([np.inf, np.inf]), tf.placeholder(tf.float32)
    update = tf.assign(best, tf.where(x > 0, tf.minimum(best, x), best))
    session = guard(tf.Session())
    session.run(tf.global_variables_initializer())
    for value in ([3, -1], [2, -1], [2, 2]):
        session.run([best, update], {x: value})


def hunt_healthy_large_values(guard, tf):
    x = tf.placeholder(tf.float32)
    run(guard, tf, [x, tf.assign(tf.Variable([0.0, 0.0]), x)], x, [3e38, -3e38])


def hunt_healthy_discarded_nan(guard, tf):
    x = tf.placeholder(tf.float32)
    run(guard, tf, tf.where(tf.is_nan(x), tf.zeros_like(x), tf.log(x)), x, [np.nan, 1])


@hunts_in(globals())
def test_hunt(hunt, engine, tmp_path):
    judge(hunt, tmp_path, engine)
