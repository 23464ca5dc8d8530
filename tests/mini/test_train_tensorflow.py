"""Whole programs, run in both engines with only the import changed."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as real

import graphdbg.mini as mini


def variable(tf, value, **options):
    # TensorFlow 2 would otherwise make resource variables, whose nodes have other names.
    return tf.Variable(value, **options, **({"use_resource": False} if tf is real else {}))


def nodes(tf, build):
    def name(item):
        # Here the constant that holds an axis takes the name of the Python argument.
        return re.sub(r"/dim(ension)?\b", "/axis", item.name)

    with tf.Graph().as_default() as graph:
        build(tf)
        return {name(op): (op.type, [*map(name, op.inputs)]) for op in graph.get_operations()}


def discriminator(tf):
    x = tf.placeholder(tf.float32, [None, 2])
    with tf.name_scope("Discrim"):
        for name in ("w", "w", None):
            w = variable(tf, tf.ones([2, 2]), name=name)
            x = tf.matmul(tf.nn.relu(x), w) + variable(tf, [0.0, 0.0], name="b")
    with tf.name_scope("d_loss"):
        return -tf.reduce_mean(tf.log(x))


def assorted_ops(tf):
    x = tf.placeholder(tf.float32, [None, 2], name="x")
    [x + 1, tf.add(x, 1), 1 + x, tf.add(x, x, name="add_5"), x + x, x + x, x + x, x - 1]
    [2 * x, x / 2, x**2, x @ x, -x, abs(x), x < 1, x >= 1, tf.divide(x, x)]
    [tf.multiply(x, x), tf.subtract(x, x), tf.pow(x, 2), tf.clip_by_value(x, 0, 1)]
    [tf.reduce_sum(x, 0), tf.reduce_max(x), tf.constant(1), tf.argmax(x, 1), tf.shape(x)]
    [tf.reshape(x, [4]), tf.expand_dims(x, 0), tf.concat([x, x], 0), tf.cast(x, tf.int32)]
    [tf.sigmoid(x), tf.nn.softmax(x), tf.identity(x), tf.stop_gradient(x), tf.zeros([2])]
    with tf.name_scope("outer") as outer, tf.name_scope("inner"):
        tf.exp(x)
    with tf.name_scope("outer"):
        tf.exp(x)
        with tf.name_scope(outer):
            tf.exp(x)
        with tf.name_scope(None):
            tf.exp(x)
    w = variable(tf, 1.0, name="w")
    tf.group(tf.assign(w, 2), tf.assign_add(w, 1))
    tf.global_variables_initializer()


@pytest.mark.parametrize("build", [discriminator, assorted_ops])
def test_forward_graphs_have_the_same_names_types_and_inputs(build):
    assert nodes(mini, build) == nodes(real, build)


@pytest.mark.parametrize(
    "optimizer", ["GradientDescentOptimizer", "AdamOptimizer", "RMSPropOptimizer"]
)
def test_gradient_and_update_nodes_have_the_same_names(optimizer):
    def build(tf):
        getattr(tf.train, optimizer)(0.1).minimize(discriminator(tf))

    ours, theirs = nodes(mini, build), nodes(real, build)
    for name in (
        "d_loss/Log_grad/Reciprocal",
        "d_loss/Log_grad/mul",
        "Discrim/Relu_1_grad/ReluGrad",
    ):
        assert ours[f"gradients/{name}"][0] == theirs[f"gradients/{name}"][0]

    def updates(graph):
        return {
            name: (op_type, inputs[:-1])
            for name, (op_type, inputs) in graph.items()
            if op_type.startswith("Apply")
        }

    assert len(updates(ours)) == 6
    assert updates(ours) == updates(theirs)


def test_shared_variables_have_the_same_names():
    def names(tf):
        with tf.Graph().as_default():
            made = []
            for _ in range(2):
                with tf.name_scope("tower"), tf.variable_scope("net", reuse=tf.AUTO_REUSE):
                    with tf.variable_scope("layer"):
                        w = tf.get_variable("w", [2], initializer=tf.zeros_initializer)
                    made += [w, tf.square(w)]
            with tf.variable_scope("net", reuse=True):
                made += [tf.get_variable("layer/w"), tf.square(w)]
            return [item.name for item in made + tf.trainable_variables("net")]

    assert names(mini) == names(real)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "optimizer", ["GradientDescentOptimizer", "AdamOptimizer", "RMSPropOptimizer"]
)
def test_a_classifier_trains_to_the_same_weights(optimizer, dtype):
    def train(tf):
        rng = np.random.default_rng(0)
        with tf.Graph().as_default(), tf.Session() as sess:
            x, labels = tf.placeholder(dtype, [None, 4]), tf.placeholder(dtype, [None, 3])
            rate = tf.constant(0.1)
            w1, w2 = (tf.Variable(rng.normal(size=s), dtype=dtype) for s in [(4, 5), (5, 3)])
            b, frozen = tf.Variable(tf.zeros([3], dtype)), tf.Variable(tf.ones([5], dtype))
            logits = tf.matmul(tf.tanh(tf.matmul(x, w1) + frozen), w2) + b
            losses = tf.nn.softmax_cross_entropy_with_logits(labels=labels, logits=logits)
            chosen = getattr(tf.train, optimizer)(rate)
            step = chosen.minimize(tf.reduce_mean(losses), var_list=[w1, w2, b])
            tf.global_variables_initializer().run()
            for _ in range(10):
                step.run({x: rng.normal(size=(8, 4)), labels: np.eye(3)[rng.integers(3, size=8)]})
            return sess.run(tf.global_variables())

    for ours, theirs in zip(train(mini), train(real), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def test_the_classic_gan_trains_only_the_listed_variables():
    tf = mini

    def layer(inputs, outputs):
        xavier = tf.random_normal(shape=[inputs, outputs], stddev=1.0 / tf.sqrt(inputs / 2.0))
        return [tf.Variable(xavier), tf.Variable(tf.zeros(shape=[outputs]))]

    def network(x, theta):
        hidden = tf.nn.relu(tf.matmul(x, theta[0]) + theta[1])
        return tf.nn.sigmoid(tf.matmul(hidden, theta[2]) + theta[3])

    with tf.Graph().as_default(), tf.Session() as sess:
        tf.set_random_seed(0)
        x, z = (tf.placeholder("float", shape=[None, n]) for n in (4, 2))
        theta_d, theta_g = layer(4, 8) + layer(8, 1), layer(2, 8) + layer(8, 4)
        fake = network(network(z, theta_g), theta_d)
        loss = -tf.reduce_mean(tf.log(network(x, theta_d)) + tf.log(1.0 - fake))
        step = tf.train.AdamOptimizer(0.01).minimize(loss, var_list=theta_d)
        sess.run(tf.global_variables_initializer())
        before = sess.run(theta_g)
        feeds = {x: np.ones((5, 4)), z: np.ones((5, 2))}
        losses = [sess.run([step, loss], feed_dict=feeds)[1] for _ in range(30)]
        assert losses[-1] < losses[0]
        np.testing.assert_equal(sess.run(theta_g), before)


def test_a_classifier_as_tutorials_write_it(engine):
    tf = engine
    tf.set_random_seed(0)
    w = tf.get_variable("w", [2, 2], initializer=tf.truncated_normal_initializer(stddev=1e-7))
    logits = tf.nn.bias_add(tf.matmul(tf.constant([[1.0, 0], [0, 1]]), w), tf.Variable(tf.zeros(2)))
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[1, 0], logits=logits)
    step = tf.Variable(0, trainable=False)
    train = tf.train.GradientDescentOptimizer(1.0).minimize(tf.reduce_sum(losses), global_step=step)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        train.run()
        assert losses.eval() == pytest.approx([np.log1p(np.exp(-1))] * 2, abs=1e-5)
        assert session.run(step.assign_sub(3)) == -2
