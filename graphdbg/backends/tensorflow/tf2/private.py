"""Every use of the private API of TensorFlow 2 and Keras. Each has a test in test_private.py."""

import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType, SimpleNamespace
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.distribute import mirrored_run
from tensorflow.python.eager import backprop, context, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import op_callbacks, op_def_library, ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.trackable.autotrackable import AutoTrackable
from tensorflow.python.util import nest

from graphdbg.backends.tensorflow import op_types
from graphdbg.backends.tensorflow.private import op_definition

FUNCTION_CALL = (atomic_function.AtomicFunction, "call_flat")
NEXT_BATCH = (OwnedIterator, "_next_internal")

add_op_callback = op_callbacks.add_op_callback
remove_op_callback = op_callbacks.remove_op_callback
unrecorded = record.stop_recording
"""A block that no gradient tape hears of."""
is_taping = record.could_possibly_record

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ROOT = os.path.dirname(os.path.dirname(backprop.__file__))
_FOR_ITSELF = tuple(
    os.path.join(_ROOT, each, "") for each in ("checkpoint", "data", "summary", "training")
)
_ANY_TENSOR = tf.TensorSpec(None)
_MOST_FRAMES_TO_A_CALLER = 14


# Functions.


def is_traced(target: object) -> bool:
    kinds = tf.types.experimental
    return isinstance(target, kinds.PolymorphicFunction | kinds.ConcreteFunction)


def is_trackable_object(target: object) -> bool:
    return isinstance(target, AutoTrackable) and not isinstance(target, tf.train.Checkpoint)


def traced_graph(function: Any) -> Any:
    """None if it has only a definition. Its `graph` would then build one."""
    return function._cached_graph


def graphs_being_traced() -> Iterator[Any]:
    """Innermost first."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def is_called_by_tensorflow(frame: FrameType | None) -> bool:
    """To save a checkpoint, say."""
    for _ in range(_MOST_FRAMES_TO_A_CALLER):
        if frame is None:
            break
        if frame.f_code.co_filename.startswith(_FOR_ITSELF):
            return True
        frame = frame.f_back
    return False


def is_initializer(function: Any) -> bool:
    return bool(function.graph.name == "initialize_variables")


def is_for_a_tape(function: Any) -> bool:
    return bool(function.name.startswith(b"__forward"))


def may_write(function: Any) -> bool:
    return _may_write(function.name.decode())


@cache
def _may_write(name: str) -> bool:
    nodes = context.context().get_function_def(name).node_def
    called = (f.name for node in nodes for x in node.attr.values() for f in (x.func, *x.list.func))
    return any(op_types.WRITES.match(x.op) for x in nodes) or any(
        map(_may_write, filter(None, called))
    )


def variables_of(graph: Any) -> list[Any]:
    with suppress(AssertionError):  # one of them has been deleted
        return list(graph.variables)
    return []


def capture_count(graph: Any) -> int:
    """Of the last inputs, which the function has taken from its surroundings."""
    return len(graph.internal_captures) + len(graph.deferred_internal_captures)


def call_in_graph(function: Any, inputs: Sequence[Any], graph: Any) -> Any:
    with graph.as_default():
        options = context.context().function_call_options.as_attrs()
        atomic_function.make_call_op_in_graph(function, list(inputs), options)
    return graph.get_operations()[-1]


class _Renamed(atomic_function.AtomicFunction):  # type: ignore[misc]
    __slots__ = ()

    def __del__(self) -> None:
        """It owns nothing."""

    @property
    def graph_debug_info(self) -> Any:
        """The original's, from which an error's message takes the program's lines."""
        return self._bound_context.get_graph_debug_info(self._cached_definition.signature.name)


def renamed(function: Any, name: str, extra_count: int) -> Any:
    """An object that passes for the function, and calls a copy that has further results."""
    other = object.__new__(_Renamed)
    for slot in atomic_function.AtomicFunction.__slots__:
        setattr(other, slot, getattr(function, slot))
    other._cached_graph = other._generated_graph = None  # or else it would keep its plan alive
    outputs = [*function.function_type.flat_outputs, *[_ANY_TENSOR] * extra_count]
    other._name, other._cached_definition = name.encode(), function.cached_definition
    other._function_type = SimpleNamespace(flat_outputs=outputs)
    return other


def definition_of(body: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """A function with no result, of some ops of a graph. It leaves out their control inputs."""
    definition, names = function_pb2.FunctionDef(), {}
    definition.signature.name = "shadow"
    for place, tensor in enumerate(inputs):
        names[tensor.name] = f"graphdbg_argument_{place}"
        dtype = tensor.dtype.base_dtype.as_datatype_enum
        definition.signature.input_arg.add(name=names[tensor.name], type=dtype)
    for op in body:
        names.update(
            zip((each.name for each in op.outputs), references_to(op, op.name), strict=True)
        )
    for op in body:
        node = definition.node_def.add()
        node.CopyFrom(op.node_def)
        node.input[:], node.device = [names[each.name] for each in op.inputs], ""
        node.attr.pop("_class", None)
    return definition


def references_to(op: Any, node_name: str) -> Iterator[str]:
    """To its outputs, as a function's definition spells them."""
    for argument in op.op_def.output_arg:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        yield from (f"{node_name}:{argument.name}:{k}" for k in range(count))


def register_function(definition: Any) -> None:
    context.context().add_function_def(definition)


def call_function(name: bytes, inputs: Sequence[Any], count: int) -> list[Any]:
    return context.context().call_function(name, list(inputs), count) or []


def not_converted(function: _Function) -> _Function:
    """AutoGraph leaves it as it is, but stays switched on."""
    return autograph.autograph_artifact(function)  # type: ignore[no-any-return]


def converted(function: Any, args: Any, kwargs: Any) -> Any:
    """Calls it with AutoGraph on or off, as it was for the caller."""
    return autograph.tf_convert(function, ag_ctx.control_status_ctx(), False)(*args, **kwargs)


def attribute_value(value: Any, definition: Any) -> Any:
    return op_def_library.value_to_attr_value(value, definition.type, definition.name)


# Variables.


def shared_variable(name: str, dtype: Any) -> Any:
    """The handle of a scalar that a function can find by this name."""
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=(), shared_name=name)


def release(functions: Sequence[str], handles: Sequence[Any]) -> None:
    with suppress(Exception), context.eager_mode():  # the runtime may be shutting down
        for handle in handles:
            tf.raw_ops.DestroyResourceOp(resource=handle)
        for name in functions:
            context.context().remove_function(name)


def is_variable_type(kind: type) -> bool:
    return issubclass(kind, resource_variable_ops.BaseResourceVariable)


def components_of(variable: Any) -> Iterator[tuple[Any, str]]:
    """The handle and name of the variable, or of each of its copies on the replicas."""
    for each in getattr(variable, "_values", None) or [variable]:
        if (handle := getattr(each, "_handle", None)) is not None:
            yield handle, each.name


def name_on(handle: Any) -> str:
    """For a variable that the program no longer holds."""
    return getattr(handle, "_name", None) or "Variable"


def variable_type(handle: Any) -> tuple[Any, Any] | None:
    """The dtype and shape, if it is the handle of a variable."""
    if not is_eager_tensor(handle) or handle.dtype != tf.resource:
        return None
    data = getattr(handle, "_handle_data", None)
    if not (data and data.is_set and len(data.shape_and_type) == 1):
        return None
    dtype = tf.as_dtype(data.shape_and_type[0].dtype)
    return None if dtype == tf.variant else (dtype, tf.TensorShape(data.shape_and_type[0].shape))


# Eager ops.


def is_eager_tensor(item: object) -> bool:
    return isinstance(item, ops.EagerTensor)


def variables_read_for(frame: FrameType, count: int) -> list[Any]:
    """For each input of an op, its variable or None. The fast path reads them with no callback."""
    code, known = frame.f_code, frame.f_locals
    given = tf.nest.flatten([known.get(name) for name in code.co_varnames[: code.co_argcount]])
    is_generated = os.path.basename(code.co_filename).startswith("gen_")
    variables = [each if is_generated and is_variable_type(type(each)) else None for each in given]
    return [*variables, *[None] * count][:count]


def is_a_replicas_thread() -> bool:
    """Such threads take turns, and have the op callbacks of the one that waits for them."""
    return isinstance(threading.current_thread(), mirrored_run._MirroredReplicaThread)


def replica_number() -> int | None:
    """Of the replica that this thread runs, if there are several."""
    thread: Any = threading.current_thread()
    return thread.replica_id if is_a_replicas_thread() and len(thread.devices) > 1 else None


def original_lines() -> dict[tuple[str, int], tuple[str, int, str]]:
    """For each line that AutoGraph has generated, its original's file, line and function."""
    by_code = list(autograph._TRANSPILER._cache._cache.values())
    factories = (each for by_options in by_code for each in list(by_options.values()))
    return {
        (made.filename, made.lineno): (x.loc.filename, x.loc.lineno, x.function_name or "<lambda>")
        for factory in factories
        for made, x in factory.source_map.items()
    }


def eager_scope() -> str:
    return str(context.context().scope_name)


def flatten_with_paths(structure: Any) -> list[tuple[tuple[Any, ...], Any]]:
    return list(nest.flatten_with_tuple_paths(structure, expand_composites=True))


def gradient_in_progress(frame: FrameType | None, depth: int) -> tuple[Any, str, list[Any]] | None:
    """What stands for this call of a gradient function, its op's type, and its tensors."""
    for _ in range(depth):
        if frame is None:
            break
        if frame.f_code is backprop._gradient_function.__code__:
            known = frame.f_locals
            tensors = [*(known["inputs"] or ()), *(known["outputs"] or ())]
            return known["mock_op"], known["op_name"], tensors
        frame = frame.f_back
    return None


@contextmanager
def building(graph: Any, forward: Any, after: Sequence[Any]) -> Iterator[None]:
    with graph.as_default(), graph._original_op(forward), graph.control_dependencies(after):
        yield


def add_op(op_type: str, inputs: Sequence[Any], flat_attrs: Sequence[Any], name: str) -> Any:
    """To the default graph, with the attributes that an op callback was given."""
    given = dict(zip(flat_attrs[::2], flat_attrs[1::2], strict=True)) if flat_attrs else {}
    attrs = {
        each.name: attribute_value(given[each.name], each)
        for each in op_definition(op_type).attr
        if given.get(each.name) is not None
    }
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(op_type, list(inputs), attrs=attrs, name=name)


# Datasets.


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


def datasets_behind(handles: Sequence[Any]) -> dict[int, Any]:
    """By the id of each handle that is an iterator's or a dataset's."""
    wanted, found = set(map(id, handles)), {}
    for each in gc.get_objects() if wanted else ():
        if issubclass(type(each), OwnedIterator) and dataset_of(each) is not None:
            found[id(each._iterator_resource)] = each._dataset
        elif issubclass(type(each), tf.data.Dataset):
            found[id(vars(each).get("_variant_tensor_attr"))] = each
    return {key: each for key, each in found.items() if key in wanted}


def functions_in(dataset: Any) -> Iterator[Any]:
    """The graph of each function of a pipeline, from its beginning."""
    for each in dataset._inputs():
        yield from functions_in(each)
    yield from (each.function.graph for each in dataset._functions())
