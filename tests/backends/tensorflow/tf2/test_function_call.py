import keras
import numpy as np
import pytest
import tensorflow as tf

import graphdbg
from tests.analysis.nan.support import code, raised
from tests.support import run_python


def test_a_label_out_of_range_under_xla():
    def loss(labels):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.ones([2, 3]))
        return tf.reduce_mean(losses)

    labels = tf.constant([0, 3])
    details = raised(lambda: graphdbg.guard(tf.function(loss, jit_compile=True))(labels)).details
    assert "the label 3 is out of range" in details["cause"]
    assert code(details["origin"]).startswith("losses =")
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        graphdbg.guard(tf.function(loss))(labels)
    assert "the label 3 is out of range" in caught.value.__notes__[0]


def test_a_replay_draws_what_xla_drew(tmp_path):
    draw = tf.function(
        lambda seed: tf.random.stateless_normal([3], seed, name="draw") * 2, jit_compile=True
    )
    result = graphdbg.record(draw, tmp_path)(tf.constant([1, 2]))
    assert np.allclose(graphdbg.open_dump(tmp_path).latest.tensor("draw") * 2, result)


def batches(*values):
    return tf.data.Dataset.from_tensor_slices(tf.constant(values))


def over_a_dataset(dataset, total):
    for x in dataset:
        y = tf.sqrt(x)
        total.assign_add(y)


def over_an_iterator(dataset, total):
    for x in iter(dataset):
        y = tf.sqrt(x)
        total.assign_add(y)


def into_a_result(dataset, total):
    found = 0.0
    for x in dataset:
        y = tf.sqrt(x)
        found += y
    return total.assign(found)


def reduced(dataset, total):
    def add(found, x):
        y = tf.sqrt(x)
        return found + y

    return total.assign(dataset.reduce(0.0, add))


LOOPS = [over_a_dataset, over_an_iterator, into_a_result, reduced]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_dataset_loop_inside(loop):
    step, total = graphdbg.guard(tf.function(loop)), tf.Variable(0.0)
    step(batches(1.0, 4, 9), total)
    assert total == 6
    origin = raised(lambda: step(batches(1.0, 4, -9, 1), total)).details["origin"]
    assert (code(origin), origin["iteration"]) == ("y = tf.sqrt(x)", 2)


def normalize(x):
    centred = x - 1
    return centred / centred


@pytest.mark.parametrize("way", ["batch", "iterator", "dataset"])
def test_a_nan_from_a_map(way):
    dataset, total = batches(2.0, 1).map(normalize).prefetch(1), tf.Variable(0.0)
    iterator = iter(dataset)
    loops = {
        "batch": lambda: list(map(tf.function(lambda x: x * 2), dataset)),
        "iterator": lambda: list(map(tf.function(lambda each: next(each) * 2), [iterator] * 2)),
        "dataset": lambda: tf.function(over_a_dataset)(dataset, total),
    }
    with graphdbg.guard():
        details = raised(loops[way]).details
    assert "came from the input pipeline, whose Dataset.map runs normalize" in details["cause"]
    assert code(details["origin"]) == "return centred / centred"


@pytest.mark.parametrize("calling", [tf.py_function, tf.numpy_function])
def test_a_nan_from_python(calling):
    def load(x):
        return np.float32(np.nan) * np.asarray(x)

    step = graphdbg.guard(tf.function(lambda x: calling(load, [x], tf.float32) + 1))
    details = raised(lambda: step(tf.ones(2))).details
    assert "came from the Python function load" in details["cause"]
    assert code(details["origin"]) == "def load(x):"


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_wrong_answer(jit_compile):
    step = graphdbg.guard(tf.function(lambda x: tf.argmax(tf.sqrt(x) * 2), jit_compile=jit_compile))
    assert step(tf.constant([1.0, 4])) == 1
    assert "finite but wrong" in raised(lambda: step(tf.constant([1.0, -4]))).report


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.float64, tf.complex64])
def test_the_filter_sees_a_harmless_value_deep_inside_and_replays_nothing_before(
    dtype, capsys, tmp_path
):
    @tf.function
    def step(x):
        for _ in tf.range(3):
            if tf.reduce_any(tf.math.real(x) > 0):
                x = tf.where(x == 0, x, 1 / x) * 2
        return x

    wrapped = graphdbg.wrap(step, commands=["run -f has_inf_or_nan"], dump_root=tmp_path)
    for second in (1, 2, 0, 0):
        wrapped(tf.constant([1, second], dtype))
    assert [run.number for run in graphdbg.open_dump(tmp_path).runs] == [3]
    assert "harmless" in capsys.readouterr().out


def test_profiling(capsys):
    graphdbg.wrap(tf.function(lambda x: x @ x), commands=["run -p"])(tf.ones([2, 2]))
    assert "MatMul" in capsys.readouterr().out


def test_mirrored_replicas(tmp_path):
    program = """
        import numpy as np, tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        import keras, graphdbg

        def train(watch, x):
            keras.utils.set_random_seed(0)
            with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
                log = keras.layers.Lambda(lambda x: keras.ops.log(x))
                model = keras.Sequential([keras.Input((2,)), log, keras.layers.Dense(1)])
                model.compile("adam", "mse")
            watch(model).fit(x, np.ones(8), batch_size=4, shuffle=False, verbose=0)
            return model.get_weights()[0]

        x = np.arange(1.0, 17).reshape(8, 2)
        print((train(graphdbg.guard, x) == train(lambda model: model, x)).all())
        for row in (4, 7):
            try:
                train(graphdbg.guard, np.where(np.arange(8)[:, None] == row, -1, x))
            except graphdbg.NumericsError as error:
                print(error.report)
    """
    done = run_python(tmp_path, program)
    assert done.stdout.startswith("True\n") and "goes on" not in done.stderr, done.stderr
    assert done.stdout.index("of replica 0") < done.stdout.index("of replica 1")
    assert done.stdout.count("log of a negative number") == 2
    assert "another process" not in done.stdout


def test_a_large_optimizer_state_is_not_copied_and_faults_are_still_traced():
    def train(watch, size):
        keras.utils.set_random_seed(0)
        weight, optimizer = keras.Variable(np.ones(1 << 17, "f")), keras.optimizers.Adam()
        optimizer.build([weight])

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sqrt(weight * x))
            optimizer.apply(tape.gradient(loss, [weight]), [weight])

        step = watch(step)
        for each in (1.0, size):
            step(tf.constant(each))
        return weight.numpy()

    assert (train(graphdbg.guard, 2.0) == train(lambda step: step, 2.0)).all()
    details = raised(lambda: train(graphdbg.guard, 0.0)).details
    assert code(details["origin"]).startswith("loss =") and not details["other_origins"]


def test_a_recorded_loop_has_each_iteration_of_each_call(tmp_path):
    total = tf.Variable(0.0, name="total")

    @tf.function
    def step(x):
        for _ in tf.range(3):
            x = tf.multiply(x, 2, name="twice")
        total.assign_add(x)

    step = graphdbg.record(step, tmp_path)
    for x in (1.0, 2.0, 3.0):
        step(tf.constant(x))
    runs = graphdbg.open_dump(tmp_path).runs
    assert [[run.tensor("while/twice", k) for k in range(3)] for run in runs] == [
        [2, 4, 8],
        [4, 8, 16],
        [6, 12, 24],
    ]
    assert [run.value(run.writes["total"][-1]) for run in runs] == [8, 24, 48]


def test_a_branch_in_a_loop_has_the_loops_iteration():
    @tf.function
    def divided(x):
        for k in tf.range(8):
            if k > 4:
                x /= tf.cast(k - 6, tf.float32)
        return x

    assert "iteration 6)" in raised(lambda: graphdbg.guard(divided)(tf.ones(2))).report


def test_a_division_by_a_constant_in_a_map_is_no_suspect():
    dataset = batches(2.0, 1).map(normalize).map(lambda x: (x / 255) ** 2)
    double = graphdbg.guard(tf.function(lambda x: x * 2))
    details = raised(lambda: list(map(double, dataset))).details
    assert code(details["origin"]) == "return centred / centred"


@pytest.mark.parametrize("is_singular", [False, True])
def test_scaled_gradients_that_are_applied_elsewhere(is_singular):
    dense = keras.layers.Dense(1, dtype="mixed_float16", kernel_initializer="ones")
    dense.build((None, 2))
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-3))
    optimizer.build(dense.weights)

    @graphdbg.guard
    @tf.function
    def gradients(x):
        with tf.GradientTape() as tape:
            y = tf.cast(dense(x), tf.float32)
            loss = optimizer.scale_loss(tf.reduce_mean(tf.sqrt(y * 0) if is_singular else y * y))
        return tape.gradient(loss, dense.weights)

    def train():
        for _ in range(12):
            optimizer.apply(gradients(tf.fill((4, 2), 5.0)), dense.weights)

    if is_singular:
        assert "tf.sqrt" in code(raised(train).details["origin"])
    else:
        train()
        assert (dense.kernel.numpy() < 1).all()
