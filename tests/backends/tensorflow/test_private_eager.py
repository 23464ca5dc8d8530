"""What graphdbg assumes of the private API of TensorFlow 2 and Keras."""

import sys

import keras
import pytest
import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.step_plan import may_write
from graphdbg.backends.tensorflow.private import function_definition, python_function


@pytest.fixture
def calls(monkeypatch):
    """Each function that is called eagerly, with its arguments and the caller's frame."""
    seen, original = [], getattr(*private.FUNCTION_CALL)

    def call(function, *arguments):
        seen.append((function, arguments, private.is_called_by_tensorflow(sys._getframe())))
        return original(function, *arguments)

    monkeypatch.setattr(*private.FUNCTION_CALL, call)
    return seen


def test_a_call_gives_its_graph_its_captures_and_its_variables(calls):
    weight = tf.Variable([1.0], name="weight")
    step = tf.function(lambda x: weight.assign_add(x))
    step(tf.ones(1))
    ((function, (x, handle), is_internal),) = calls
    assert private.is_traced(step) and not is_internal and may_write(function.name.decode())
    assert private.capture_count(function.graph) == 1 and private.variable_type(x) is None
    assert private.variable_type(handle) == (tf.float32, [1])
    (variable,) = private.variables_of(function.graph)
    assert [(id(h), name) for h, name in private.components_of(variable)] == [
        (id(handle), "weight:0")
    ]


def test_functions_for_a_tape_and_for_an_initializer_are_told_apart(calls):
    made, x = [], tf.ones(1)
    step = tf.function(lambda x: (made or made.append(tf.Variable(2.0)) or made)[0] * x)
    with tf.GradientTape():
        assert private.is_taping()
        step(x)
    assert private.is_initializer(calls[0][0]) and private.is_for_a_tape(calls[-1][0])
    assert not private.is_taping()


def test_a_copy_is_called_in_the_functions_place_and_keeps_its_lines(calls):
    @tf.function
    def step(x):
        return tf.debugging.check_numerics(x, "bad")

    step(tf.ones(1))
    function = calls[0][0]
    definition = function_definition(function.name.decode())
    definition.signature.name += "_copy"
    private.register_function(definition)
    copy = private.renamed(function, definition.signature.name, 0)
    assert copy.call_flat(tf.ones(1))[0] == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"test_private_eager\.py"):
        copy.call_flat(tf.constant([float("nan")]))
    private.release([definition.signature.name], [])


def test_a_callback_hears_ops_their_hidden_reads_and_their_gradients():
    heard, weight = [], tf.Variable(2.0)

    def callback(op, inputs, attrs, outputs, op_name=None, graph=None):
        frame = sys._getframe(1)
        gradient = private.gradient_in_progress(frame, 16)
        heard.append((op, private.variables_read_for(frame, len(inputs)), gradient and gradient[1]))

    private.add_op_callback(callback)
    try:
        with tf.GradientTape() as tape:
            root = tf.sqrt(weight)
        tape.gradient(root, weight)
    finally:
        private.remove_op_callback(callback)
    assert heard[0][0] == "Sqrt" and heard[0][1][0] is weight
    assert ("SqrtGrad", [None, None], "Sqrt") in heard


def test_an_iterator_leads_to_its_pipeline():
    def load(k):
        return k

    dataset = tf.data.Dataset.range(1).map(lambda k: tf.numpy_function(load, [k], tf.int64))
    iterator = iter(dataset)
    (graph,) = private.functions_in(private.dataset_of(iterator))
    assert [python_function(op) for op in graph.get_operations() if "PyFunc" in op.type] == [
        load.__code__
    ]
    assert getattr(*private.NEXT_BATCH)(iterator) == 0
    assert private.datasets_behind([dataset._variant_tensor]) == {
        id(dataset._variant_tensor): dataset
    }


def test_a_handle_keeps_its_name():
    assert private.name_on(tf.Variable(1.0, name="weight").handle) == "weight:0"


def test_a_replicas_thread_has_the_callers_callbacks():
    heard = []

    def callback(op, *args, **kwargs):
        heard.append((op, private.is_a_replicas_thread()))

    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    private.add_op_callback(callback)
    try:
        tf.exp(strategy.run(lambda: tf.sqrt(2.0)))
    finally:
        private.remove_op_callback(callback)
    assert {("Sqrt", True), ("Exp", False)} <= set(heard)


def test_a_lone_replica_has_no_number():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    assert private.replica_number() is None and strategy.run(private.replica_number) is None


def test_generated_lines_lead_back_to_their_originals():
    def doubled(x):
        return x * 2

    tf.map_fn(doubled, tf.ones(1))
    place = (__file__, doubled.__code__.co_firstlineno + 1, "doubled")
    assert place in private.original_lines().values()


def test_the_graphs_being_traced_end_with_that_of_the_function():
    found = []

    def branch():
        found.append(list(private.graphs_being_traced()))
        return 1.0

    concrete = tf.function(lambda x: tf.cond(x, branch, branch)).get_concrete_function(
        tf.TensorSpec([], tf.bool)
    )
    assert [len(each) for each in found] == [2, 2] and not list(private.graphs_being_traced())
    assert found[0][-1] is private.traced_graph(concrete._inference_function)


def test_a_tensor_has_a_size_and_a_number_of_its_own():
    serials = {private.serial_of(tf.constant([float(k), 0])) for k in range(9)}
    assert len(serials) == 9 and private.bytes_of(tf.ones((2, 3), tf.float16)) == 12


def test_the_handle_of_a_variable():
    weight, of_keras = tf.Variable(1.0), keras.Variable(1.0)
    assert private.handle_of(weight) is weight.handle and private.handle_of(tf.ones(1)) is None
    assert private.handle_of(of_keras) is of_keras.value.handle


def test_tapes_can_be_paused():
    with tf.GradientTape():
        private.pause_tapes()
        assert private.are_tapes_paused() and not private.is_taping()
        private.resume_tapes()
        assert private.is_taping()
