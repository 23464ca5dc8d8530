"""Every use of TensorFlow's private API. Each has a test in test_private.py."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

from tensorflow.core.protobuf import config_pb2
from tensorflow.core.util import event_pb2
from tensorflow.python.client.session import BaseSession as BaseSession
from tensorflow.python.eager import context, execute, imperative_grad
from tensorflow.python.framework import function_def_to_graph, op_def_registry, ops
from tensorflow.python.ops import gen_resource_variable_ops, gradients_util, script_ops
from tensorflow.python.training import monitored_session

from graphdbg.backends.shared.stand_in import Proxy

Event = event_pb2.Event
GRADIENT_BUILDERS = (gradients_util.__file__, imperative_grad.__file__)
"""The files that call each op's gradient function."""
FlatRun = Callable[[list[Any], list[Any], dict[Any, Any]], list[Any]]
"""Takes target ops, fetched tensors, and converted feeds by tensor reference."""


def is_session(target: object) -> bool:
    return isinstance(target, BaseSession)


def is_monitored(target: object) -> bool:
    return isinstance(target, monitored_session._MonitoredSession)


def raw_session(monitored: Any) -> Any:
    """None once the session is closed."""
    return monitored._tf_sess()


def caller_fetches(fetches: Any) -> tuple[Any] | None:
    """The program's part of the fetches, if a monitored session joined them with its hooks'."""
    return (fetches["caller"],) if isinstance(fetches, dict) and "caller" in fetches else None


def is_entered(session: Any) -> bool:
    return getattr(session, "_default_session_context_manager", None) is not None


def default_session(session: Any) -> Any:
    return BaseSession.as_default(session)


def is_closed(session: Any) -> bool:
    return bool(session._closed)


def runs_as_usual(session: Any) -> bool:
    return session.__class__.run is BaseSession.run and not session._closed


class _Interceptor(Proxy):
    _run = BaseSession._run

    def _do_run(self, handle: Any, targets: Any, fetches: Any, feeds: Any, *options: Any) -> Any:
        if any(options):  # added by a subclass's own `run`, as C buffers
            return self._graphdbg_target._do_run(handle, targets, fetches, feeds, *options)
        return self._graphdbg_flat_run(targets, fetches, feeds)


def run_through(session: Any, fetches: Any, feed_dict: Any, flat_run: FlatRun) -> Any:
    """Lets TensorFlow check the arguments and shape the results, with `flat_run` in between."""
    interceptor = _Interceptor(session)
    vars(interceptor)["_graphdbg_flat_run"] = flat_run
    return session.__class__.run(interceptor, fetches, feed_dict)


def run_flat(session: Any, targets: Any, fetches: Any, feeds: Any) -> list[Any]:
    return session._do_run(None, targets, fetches, feeds, None, None)  # type: ignore[no-any-return]


def run_public(session: Any, fetches: Any, feeds: Any, options: Any, run_metadata: Any) -> Any:
    """`Session.run` itself, past any subclass or attached debugger."""
    return BaseSession.run(session, fetches, feeds, options, run_metadata)


def make_callable(
    session: Any,
    feeds: Sequence[str],
    fetches: Sequence[str],
    targets: Sequence[str],
    options: Any = None,
    connections: Sequence[tuple[str, str]] = (),
) -> Callable[..., list[Any]]:
    """A prepared run, which costs far less per fetch than `Session.run` and raises alike."""
    wanted = config_pb2.CallableOptions(
        feed=feeds, fetch=fetches, target=targets, run_options=options
    )
    for to_tensor, from_tensor in connections:
        wanted.tensor_connection.add(from_tensor=from_tensor, to_tensor=to_tensor)
    prepared = session._make_callable_from_options(wanted)

    def call(values: Sequence[Any], run_metadata: Any = None) -> Any:
        return session._do_call(lambda: prepared(*values, run_metadata=run_metadata))

    return call


def is_stateful(op: Any) -> bool:
    return bool(op._is_stateful)


def is_ref(dtype: Any) -> bool:
    return bool(dtype._is_ref_dtype)


def forward_op(op: Any) -> Any:
    """The op that a gradient op differentiates, or None."""
    forward = op._original_op
    while forward is not None and forward._original_op is not None:
        forward = forward._original_op
    return forward


def gradient_function(op: Any) -> tuple[str, str] | None:
    """Its file and its name."""
    try:
        code = ops._gradient_registry.lookup(op.type).__code__
    except (LookupError, AttributeError):
        return None
    return code.co_filename, code.co_name


def function_graph(graph: Any, name: str, input_count: int) -> Any:
    """The graph of a function in the library, or None. Its ops have stacks unless imported."""
    while graph is not None:
        function = graph._get_function(name)
        if function is not None:
            body = getattr(function, "graph", None)
            if body is not None and len(getattr(body, "inputs", ())) == input_count:
                return body
            with graph.as_default():
                return function_def_to_graph.function_def_to_graph(function.cached_definition)
        graph = getattr(graph, "outer_graph", None)
    return None


def op_definition(op_type: str) -> Any:
    return op_def_registry.get(op_type)


@contextmanager
def eager_execution() -> Iterator[None]:
    """On this thread alone, whatever the program has chosen."""
    with context.eager_mode():
        context.ensure_initialized()
        yield


def run_kernel(op_type: str, output_count: int, inputs: list[Any], attrs: dict[str, Any]) -> Any:
    flat_attrs = tuple(item for pair in attrs.items() for item in pair)
    outputs = execute.quick_execute(
        op_type.encode(), output_count, inputs, flat_attrs, context.context()
    )
    return outputs or []


def must_compile(call: Any) -> bool:
    """Whether XLA compiles the function that the op calls."""
    return "_XlaMustCompile" in call.node_def.attr and bool(call.get_attr("_XlaMustCompile"))


def function_definition(name: str) -> Any:
    """A copy."""
    return context.context().get_function_def(name)


def python_function(op: Any) -> CodeType | None:
    """The code that a py_func calls, past TensorFlow's and AutoGraph's wrappers."""
    function = script_ops._py_funcs._funcs.get(op.get_attr("token").decode())
    function = inspect.unwrap(getattr(function, "_func", function)) if function else None
    return getattr(function, "__code__", None)


def scratch_variable(like: Any) -> Any:
    """The handle of a new eager variable, which goes with the handle."""
    name = context.anonymous_name()
    return gen_resource_variable_ops.var_handle_op(like.dtype, like.shape, shared_name=name)


def share_gpu_options(session: Any) -> None:
    """With the eager runtime that a replay will start, which would otherwise take every GPU."""
    eager, config = context.context(), session._config
    if config is not None and config.HasField("gpu_options") and not eager._initialized:
        if eager._config is None:
            eager._config = config_pb2.ConfigProto()
        eager._config.gpu_options.CopyFrom(config.gpu_options)
