"""Has the real tfdbg write dumps."""

import numpy as np

ALL_OPS = ["DebugIdentity", "DebugNanCount", "DebugNumericSummary"]
CPU0, CPU1 = (f"/job:localhost/replica:0/task:0/device:CPU:{k}" for k in range(2))


def real():
    from tensorflow.python import debug

    return debug


def two_cpus(tf):
    return tf.Session(config=tf.ConfigProto(device_count={"CPU": 2}))


def dumping(tf, root, debug_ops=("DebugIdentity",)):
    options = real().WatchOptions(list(debug_ops), tolerate_debug_op_creation_failures=True)
    return real().DumpingDebugWrapperSession(
        two_cpus(tf), str(root), watch_fn=lambda *_: options, pass_through_operrors=True
    )


def model_runs(tf, root, debug_ops=("DebugIdentity",)):
    """An initializer's run, then one with two devices, a control edge and strings."""
    x = tf.placeholder(tf.float32, [3], name="in/x_1")
    # The summary ops have no kernel for strings, and fail the run.
    fed = np.array([b"a\0", b""], object) if len({*debug_ops, ALL_OPS[0]}) == 1 else np.ones(2)
    text = tf.placeholder(tf.as_dtype(fed.dtype), [2], name="text")
    w = tf.Variable([1.0, 2.0, 3.0], name="w")
    tf.Variable([1.0], name="old", use_resource=False)
    with tf.device("/cpu:1"):
        y = tf.log(tf.multiply(x, w, name="product"), name="y")
    with tf.control_dependencies([y]):
        joined = tf.add(text, text, name="joined")
    z = tf.exp(y, name="z")
    session = dumping(tf, root, debug_ops)
    session.run(tf.global_variables_initializer())
    session.run([z, joined], {x: [1, -1, 0], text: fed})
    return sorted(root.iterdir())


def loop_run(tf, root):
    x = tf.placeholder(tf.float32, [], name="x")
    with tf.device("/cpu:1"):
        step = tf.square(x, name="step")
    _, total = tf.while_loop(
        lambda i, _: i < 3, lambda i, a: (i + 1, tf.add(a, step, name="inner")), [0, x]
    )
    dumping(tf, root).run(total, {x: 2})
    return next(root.iterdir())


def watched_run(tf, folder, value=(4.0, 9.0)):
    """With no wrapper. Returns the partition graphs."""
    x = tf.placeholder(tf.as_dtype(np.asarray(value).dtype), name="x")
    y = tf.negative(tf.sqrt(x, name="root"), name="y")
    options, metadata = tf.RunOptions(output_partition_graphs=True), tf.RunMetadata()
    real().watch_graph(options, y.graph, debug_urls=f"file://{folder}")
    tf.Session().run(y, {x: value}, options, metadata)
    return metadata.partition_graphs


def file_of(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path
