"""Every use of the private API of JAX, Flax and Keras's JAX trainer.

tests/backends/jax/test_private.py and the tests of the integrations pin each.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cache, partial
from operator import attrgetter
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import (
    api,
    array,
    callback,
    config,
    core,
    distributed,
    pjit,
    source_info_util,
    tree_util,
    xla_bridge,
)
from jax._src.interpreters import ad, partial_eval
from jax._src.lib import _jax, jax_jit
from jax._src.state import AbstractRef, discharge
from jax._src.state.types import RefEffect
from jax._src.traceback_util import api_boundary

from graphdbg.backends.shared.patches import patch
from graphdbg.backends.shared.stacks import locals_of

Jitted = _jax.PjitFunction
Array = array.ArrayImpl
MAKE_JITTED = (pjit, "_cpp_pjit")
VALUE_AND_GRAD = (api, "value_and_grad")
"""A `grad` that was imported by name calls this one."""
VJP, VMAP = (api, "vjp"), (api, "vmap")
"""And these are called by a derivative that was made before the watching began."""
CALLBACKS = ((callback, "pure_callback_impl"), (callback, "io_callback_impl"))
"""What compiled code calls, with the `callback` parameter of the equation as a keyword."""
TRACE_JITTED = (pjit, "_infer_params")
"""It takes the function, its options, and the arguments with and without keywords."""
TRACE_STATE = (core.OpaqueTraceState, "__init__")
TO_HOST = (Array, "_value")
"""The property behind `float`, `print` and `device_get`."""
EXPECTED = (
    *(MAKE_JITTED, VALUE_AND_GRAD, VJP, VMAP, TRACE_JITTED, TO_HOST, *CALLBACKS),
    (jax.jit(lambda: None), "_fun", "_jit_info", "_cache_miss", "_cache_size"),
    (jax.stages.Traced, "_params", "_consts", "_in_tree"),
)

_THREEFRY = "threefry_partitionable"
_WRAPPING_MODULES = ("jax.tree_util", "jax._src.api", "jax._src.checkify", "jax._src.pmap")
"""Their functions may stand for one of the program's."""

is_top_level: Callable[[], bool] = core.trace_state_clean
untraced = partial(core.set_current_trace, core.eval_trace)
type_of = core.shaped_abstractify
flatten = tree_util.tracing_registry.flatten


def has_x64() -> bool:
    return bool(config.enable_x64.value)


def is_one_number(aval: Any) -> bool:
    return isinstance(getattr(aval, "dtype", None), np.dtype) and aval.size == 1


def is_on_own_devices(value: Any) -> bool:
    """In this process, and not offloaded to the host's memory."""
    return bool(value.is_fully_addressable) and value.aval.memory_space is jax.memory.Space.Device


def live_arrays() -> list[Any]:
    """It must not start the back end, which the program may be yet to set up."""
    return jax.live_arrays() if xla_bridge.backends_are_initialized() else []


def job_store() -> Any:
    """The key-value store of a job of several processes, or None."""
    return distributed.global_state.client


_OUR_OPTIONS = {
    **dict.fromkeys([config.debug_nans, config.debug_infs, config.debug_key_reuse], False),
    **dict.fromkeys([config.check_tracer_leaks, config.no_tracing], False),
    config.numpy_dtype_promotion: "standard",
    config.numpy_rank_promotion: "allow",
    config.transfer_guard_host_to_device: "allow",
    config.transfer_guard_device_to_host: "allow",
    config.transfer_guard_device_to_device: "allow",
}
_value_of, _AS_IT_IS = attrgetter("value"), nullcontext()


def on_our_own(has_x64: bool, device: Any = None) -> ExitStack:
    """Outside whatever the program is tracing, and free of its debugging options.

    It is no generator, since one that Ctrl-C had left suspended would undo it at any later time.
    """
    with ExitStack() as block:
        block.enter_context(untraced())
        if device and device != (jax.config.jax_default_device or jax.local_devices()[0]):
            block.enter_context(jax.default_device(device))  # JAX then compiles all anew
        for option, value in (*_OUR_OPTIONS.items(), (config.enable_x64, has_x64)):
            block.enter_context(option(value))
        return block.pop_all()


def apart_from_options(has_x64: bool) -> AbstractContextManager[Any]:
    """As `on_our_own`, but at less cost if the program has set no option that is in the way."""
    values = (has_x64, config.enable_x64.value, *map(_value_of, _OUR_OPTIONS))
    return on_our_own(has_x64) if _are_in_the_way(values) else _AS_IT_IS


@cache
def _are_in_the_way(values: tuple[Any, ...]) -> bool:
    pairs = zip(values[2:], _OUR_OPTIONS.values(), strict=True)
    return values[0] != values[1] or any(x not in (ours, None) for x, ours in pairs)


# Jitted functions.


class TracedFunction(NamedTuple):
    jaxpr: Any
    """A closed one."""
    hoisted: Sequence[Any]
    """Values that the function closes over, and that come before its arguments."""
    argument_paths: Sequence[str]
    result_paths: Sequence[str]
    in_tree: Any
    out_tree: Any
    parameters: dict[str, Any]
    """Of the `jit` primitive."""


def _traced(parameters: Any, hoisted: Sequence[Any], in_tree: Any, out_tree: Any) -> TracedFunction:
    jaxpr = parameters["jaxpr"]
    about, counts = jaxpr.jaxpr.debug_info, (len(jaxpr.in_avals), len(jaxpr.out_avals))
    paths = about.safe_arg_names(counts[0]), about.safe_result_paths(counts[1])
    return TracedFunction(jaxpr, hoisted, *paths, in_tree, out_tree, parameters)


def traced_by_user(stage: Any) -> TracedFunction:
    """From what `jitted.trace` has returned."""
    return _traced(stage._params, stage._consts, stage._in_tree, stage.out_tree)


def donated_places(parameters: Mapping[str, Any]) -> list[int]:
    return [k for k, is_donated in enumerate(parameters.get("donated_invars", ())) if is_donated]


def call_again(traced: TracedFunction, given: Sequence[Any]) -> list[Any]:
    """It waits, since each call that is under way holds memory."""
    return list(jax.block_until_ready(pjit.jit_p.bind(*given, **traced.parameters)))


class Definition:
    """A jitted function apart from its object, which it does not keep alive."""

    def __init__(self, jitted: Any) -> None:
        self.function, self._options = jitted._fun, jitted._jit_info

    def signature(self, args: Any, kwargs: Any, last: Any = None) -> tuple[Any, list[Any]]:
        """All on which JAX's own choice of a jaxpr depends, and the leaves of the arguments."""
        statics = self._options.static_argnums, self._options.static_argnames
        if any(statics):
            named, registry = (tuple(kwargs.values()), tuple(kwargs)), tree_util.tracing_registry
            structure, leaves = jax_jit.parse_arguments(args, *named, *statics, registry)
            return _signed(structure, leaves)
        if last:  # to follow its structure takes half as long as to make and compare a new one
            with suppress(TypeError, ValueError):
                return _signed(last[0], last[0].flatten_up_to((args, kwargs)))
        leaves, structure = flatten((args, kwargs))
        return _signed(structure, leaves)

    def trace(self, args: Any, kwargs: Any) -> TracedFunction:
        """The call itself then finds the jaxpr in JAX's cache, so the Python code runs once."""
        found, _ = api_boundary(pjit._infer_params)(self.function, self._options, args, kwargs)
        return _traced(found.params, found.consts, found.in_tree, found.out_tree)


def _signed(structure: Any, leaves: list[Any]) -> tuple[Any, list[Any]]:
    types = [x.aval if type(x) is Array else _type_of_a_leaf(x) for x in leaves]
    return (structure, config.trace_context(), *types), leaves


def _type_of_a_leaf(value: Any) -> Any:
    if tree_util.tracing_registry.flatten_one_level(value):  # such as a sparse array
        raise TypeError("it is a pytree")
    return type_of(value)


def is_from_jit(jitted: Any) -> bool:
    """JAX makes others for its own use."""
    return hasattr(jitted, "_jit_info")


def is_the_programs(function: Any) -> bool:
    """As opposed to an op of jax.numpy, say, or a check of our own."""
    module = str(getattr(function, "__module__", ""))
    return module in _WRAPPING_MODULES or not module.startswith(("jax.", "graphdbg."))


def _code_that_calls(fun: Any = None) -> CodeType:
    return (lambda *args, **kwargs: fun(*args, **kwargs)).__code__


def divert(jitted: Any, handler: Callable[..., Any]) -> None:
    """From now on `handler(twin, args, kwargs)` makes each call, with a twin that is not diverted.

    The object stays what it was. Its C++ dispatcher asks Python about any call that it has not
    cached, and is never given anything to cache.
    """
    asked = jitted._cache_miss
    (cell,) = asked.__closure__
    original, twin = cell.cell_contents, Jitted.__new__(Jitted)
    changes = {"cache_miss": api_boundary(original), "cache": _jax.PjitFunctionCache()}
    twin.__setstate__(jitted.__getstate__() | changes)
    asked.graphdbg_original = (original, asked.__code__)
    cell.cell_contents = lambda *args, **kwargs: (handler(twin, args, kwargs), None, False)
    asked.__code__ = _code_that_calls()  # JAX's own would rewrite the traceback of a report
    Jitted._clear_cache(jitted)
    jitted._clear_cache = partial(_clear_caches, weakref.ref(jitted), twin)


def _clear_caches(jitted: Callable[[], Any], twin: Any) -> None:
    """The program clears one so that its function is traced anew, as after a global has changed."""
    for each in filter(None, (jitted(), twin)):
        Jitted._clear_cache(each)


def count_cached(jitted: Any) -> int:
    """Of the signatures that it has been called with, since its cache was last cleared."""
    return jitted._cache_size()  # type: ignore[no-any-return]


def restore(jitted: Any) -> None:
    asked = jitted._cache_miss
    asked.__closure__[0].cell_contents, asked.__code__ = vars(asked).pop("graphdbg_original")
    del jitted._clear_cache
    jitted._clear_cache()


# Jaxprs.


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def equations_in(jaxpr: Any) -> Iterator[Any]:
    for equation in opened(jaxpr)[0].eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def needs_x64(equations: Iterable[Any]) -> bool:
    """They may, although the option is off, if it was on for a block of the function."""
    types = {getattr(x.aval, "dtype", None) for each in equations for x in each.outvars}
    return has_x64() or any(
        str(each) in ("float64", "complex128", "int64", "uint64") for each in types
    )


def scope_of_a_jit(parameters: Any) -> str:
    """Empty for one that JAX inlines. Since JAX 0.11 an enum says so."""
    is_inlined = getattr(parameters["inline"], "value", parameters["inline"]) in (True, "jax_early")
    return "" if is_inlined else str(parameters["name"].strip("_<>"))


def scan_counts(parameters: Any) -> tuple[int, int]:
    """Of its constants and its carries. Since JAX 0.11 a tree has them."""
    if "ft_in" not in parameters:
        return parameters["num_consts"], parameters["num_carry"]
    constants, carries, _ = parameters["ft_in"].unpack()
    return len(constants), len(carries)


def jaxprs_in(equation: Any) -> list[Any]:
    return list(core.jaxprs_in_params(equation.params))


def is_reference(aval: Any) -> bool:
    return isinstance(aval, AbstractRef)


def uses_references(equation: Any) -> bool:
    return equation.primitive.ref_primitive or any(
        isinstance(x, RefEffect) for x in equation.effects
    )


def without_references(jaxpr: Any) -> Any:
    """Its constants come before the arguments, and the references' values after the results."""
    unclosed = partial_eval.close_jaxpr(partial_eval.convert_constvars_jaxpr(jaxpr.jaxpr))
    return discharge.discharge_state(unclosed)


def references_in(args: Sequence[Any], parameters: Any) -> bool:
    """Whether a primitive is given any, or calls a jaxpr that closes over one."""
    closed_over = getattr(parameters.get("jaxpr"), "consts", ())
    return any(isinstance(each, jax.Ref) for each in (*args, *closed_over))


def equation_without_references(
    primitive: Any, args: Sequence[Any], parameters: Any, atom_of: Callable[[Any], Any]
) -> tuple[list[Any], Any]:
    """What the primitive takes, and an equation that gives its results and then the new values."""

    def bind(*given: Any) -> Any:
        return primitive.bind(*given, **primitive.get_bind_params(parameters))

    jaxpr = parameters["jaxpr"] if primitive is pjit.jit_p else jax.make_jaxpr(bind)(*args)
    given = [*jaxpr.consts, *args]
    call = {"call_jaxpr": without_references(jaxpr)}
    return given, new_equation(core.closed_call_p, list(map(atom_of, given)), call)


def spelt_out(equation: Any) -> Any:
    """A library's own primitive is often written in JAX's ops, as are JAX's high-level ones.

    None if this one is not.
    """
    primitive, inputs = equation.primitive, [each.aval for each in equation.invars]
    is_high = primitive.name == "call_hi_primitive"
    if is_high and type(equation.params.get("_prim")).__name__ in ("Frexp", "Ldexp"):
        return None  # these work on a number's bits, through which no NaN can be followed
    if not is_high and (isinstance(primitive.impl, partial) or not is_the_programs(primitive.impl)):
        return None
    with suppress(Exception):  # such as one that is written in NumPy
        expand = primitive.to_lojax if is_high else primitive.impl
        jaxpr = jax.make_jaxpr(lambda *given: expand(*given, **equation.params))(*inputs)
        shapes = [each.aval.shape for each in equation.outvars]
        is_new = is_high or all(each.primitive is not primitive for each in equations_in(jaxpr))
        return jaxpr if is_new and [each.shape for each in jaxpr.out_avals] == shapes else None
    return None


def source_of_callback(callback: Any) -> Any:
    """It is the same in each tracing, of which `spelt_out` makes one more than the compiler."""
    return getattr(callback.callback_func, "__code__", None) or callback


def has_effects(part: Any) -> bool:
    """Whether an equation or a jaxpr has any that a second execution would repeat."""
    return any(not isinstance(each, core.NamedAxisEffect) for each in part.effects)


def binding(equation: Any) -> Callable[..., Sequence[Any]]:
    """The equation's primitive as a function, on one device."""
    primitive, context = equation.primitive, equation.ctx
    names: Sequence[str] = getattr(config, "jaxpr_eqn_ctx_names", tuple)()  # since JAX 0.12
    options = dict(zip(names, getattr(context, "configs", ()), strict=False))
    is_partitionable = getattr(context, _THREEFRY, options.get(f"jax_{_THREEFRY}"))
    unsharded = {x: None for x in ("sharding", "out_sharding") if x in equation.params}
    parameters = equation.params | unsharded

    def apply(*given: Any) -> Sequence[Any]:
        with config.threefry_partitionable(is_partitionable):
            made = primitive.bind(*given, **primitive.get_bind_params(parameters))
        return list(made) if primitive.multiple_results else [made]

    return apply


def name_stack(equation: Any) -> tuple[list[str], list[str]]:
    """The names of its scopes, and those of the transformations that made it."""
    entries = equation.source_info.name_stack.stack
    scopes = [x.name for x in entries if isinstance(x, source_info_util.Scope)]
    return scopes, [x.name for x in entries if not isinstance(x, source_info_util.Scope)]


def keep_lines_of_backward_rules(undoing: ExitStack) -> None:
    """JAX would give the ops of a `custom_vjp`'s backward function the line of the forward call."""
    tables = (ad.primitive_transposes, ad.fancy_transposes)  # JAX 0.11 has moved it
    table = next((each for each in tables if ad.custom_lin_p in each), None)
    if table is None:  # a later JAX, which keeps them itself
        return
    original, state = table[ad.custom_lin_p], source_info_util._source_info_context

    def transpose(*args: Any, **parameters: Any) -> Any:
        outer, state.context = (
            state.context,
            source_info_util.SourceInfo(None, state.context.name_stack),
        )
        try:
            return original(*args, **parameters)
        finally:
            state.context = outer

    table[ad.custom_lin_p] = transpose
    undoing.callback(table.__setitem__, ad.custom_lin_p, original)


def places_in(traceback: Any) -> list[tuple[CodeType, int]]:
    """Code and offset, outermost first. They begin at the function that was being traced."""
    return list(zip(*traceback.raw_frames(), strict=True))[::-1]


# Eager code.


class EagerInterceptor(core.Trace):  # type: ignore[misc]
    """Has each primitive run eagerly, as it would, by way of `on_primitive`. It has no tracers."""

    on_primitive: Callable[[Any, Sequence[Any], Any], Any]
    stage_value = getattr(core.eval_trace, "stage_value", None)  # JAX 0.10.0 has none

    def __init__(self) -> None:
        super().__init__()
        self.requires_low = True

    def cur_qdd(self, value: Any) -> Any:
        return value.cur_qdd()

    def process_primitive(self, primitive: Any, args: Any, parameters: Any, /) -> Any:
        return self.on_primitive(primitive, args, parameters)

    def process_call(self, primitive: Any, function: Any, args: Any, /, *_: Any, **__: Any) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self.process_call(primitive, function, rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def process_shard_map(self, *args: Any, **parameters: Any) -> Any:
        return core.eval_trace.process_shard_map(*args, **parameters)

    def is_current(self) -> bool:
        return core.trace_ctx.trace is self

    def run(self, function: Callable[[], Any]) -> Any:
        outer = core.trace_ctx.trace
        try:
            with core.set_current_trace(self):
                return function()
        except KeyboardInterrupt:  # which may have landed on the way into or out of a block
            core.trace_ctx.set_trace(outer)
            raise


def run_eagerly(primitive: Any, args: Any, parameters: Any) -> Any:
    with core.set_current_trace(core.eval_trace):
        return core.eval_trace.process_primitive(primitive, args, parameters)


def note_trace_state(state: Any, trace: weakref.ref[Any]) -> None:
    """Flax lets only the trace that made a variable write it, so ours must pass for none."""
    state._trace_ref = core.eval_trace._weakref if isinstance(trace(), EagerInterceptor) else trace


def new_variable(aval: Any) -> Any:
    return core.Var(aval)


def new_literal(value: Any) -> Any:
    return core.Literal(value, type_of(value))


def new_equation(primitive: Any, inputs: Any, parameters: Any) -> Any:
    """At the line that is running. If the inputs do not fit, it has no outputs."""
    try:
        made, effects = primitive.abstract_eval(*(x.aval for x in inputs), **parameters)
    except (TypeError, ValueError):
        made, effects = [], core.no_effects
    outputs = list(map(core.Var, made if isinstance(made, list | tuple) else [made]))
    source = source_info_util.current()
    context = core.new_jaxpr_eqn([], [], primitive, {}, core.no_effects, source).ctx
    return core.JaxprEqn(inputs, outputs, primitive, parameters, effects, source, context)


class PlainJaxpr(NamedTuple):
    """As much of a jaxpr as is read here."""

    invars: Sequence[Any]
    outvars: Sequence[Any]
    eqns: Sequence[Any]
    constvars: Sequence[Any] = ()


def with_calls_wrapped(linear: Any, wrap: Callable[[Any], Any]) -> Any:
    """The function that `vjp` or `linearize` has returned, as the same kind of pytree."""
    if not isinstance(linear, api.VJP):
        return jax.tree_util.Partial(wrap(linear.func), *linear.args)
    make = linear.fun.func
    linear.fun = partial(lambda *given: wrap(make(*given)), *linear.fun.args)
    return linear


def behind_a_pullback(function: Any) -> Any:
    return function.fun if isinstance(function, api.VJP) else function


def is_transforming_eagerly() -> bool:
    """As opposed to being traced into a jaxpr, or being in an equation log."""
    trace = core.trace_ctx.trace
    while not isinstance(trace, partial_eval.DynamicJaxprTrace) and hasattr(trace, "parent_trace"):
        trace = trace.parent_trace
    return trace is core.eval_trace


def after_each_call(undoing: ExitStack, hear: Callable[..., None]) -> None:
    """Shows it each jitted function, and so each eager op: with arguments, keywords and results.

    It takes the hook of `debug_nans` while that is off. Only Python 3.11 needs this.
    """
    hook, first_call, unset = api._post_hook_state, pjit._run_python_pjit, config.config_ext.unset

    def run(found: Any, given: Any, *rest: Any) -> Any:
        made = first_call(found, given, *rest)
        hear(None, given, {}, made[0])
        return made

    shared = SimpleNamespace(
        set_global=lambda theirs: hook.set_global(theirs or hear),
        set_local=lambda theirs: hook.set_local(theirs or unset),
    )
    undoing.callback(api._update_debug_special_global, None)
    patch(undoing, pjit, "_run_python_pjit", run)
    patch(undoing, api, "_post_hook_state", shared)
    api._update_debug_special_global(None)
    api._update_debug_special_thread_local(None)


# Libraries.

_WRAPPERS = {
    ("jax._src.pmap", "wrapped"),
    *((f"equinox.{each}", "__call__") for each in ("_ad", "_jit", "_vmap_pmap")),
}


def paths_in_graph(node: Any) -> list[str] | None:
    """For the tree of a module that nnx has taken apart: the path of each variable, in order."""
    kind = (node.node_data() or [None])[0]
    if getattr(kind, "__name__", "") != "NodeStates" or node.children()[0].node_data() is None:
        return None
    definition = node.children()[0].node_data()[1]
    nodes, attributes = iter(definition.nodes), iter(definition.attributes)

    def below(path: tuple[str, ...]) -> Iterator[str]:
        current = next(nodes)
        if type(current).__name__ == "VariableDef":
            yield "/".join(path)
        for _ in range(getattr(current, "num_attributes", 0)):
            key, attribute = next(attributes)
            if type(attribute).__name__ == "NodeAttr":
                yield from below((*path, str(key)))
            elif type(attribute).__name__ == "LeafAttr":
                yield "/".join((*path, str(key)))

    return list(below(()))


def wrapped_call(frame: FrameType) -> tuple[Any, Sequence[Any], Any] | None:
    """The program's function and arguments, if this is the frame of Equinox's or pmap's wrapper."""
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    if place not in _WRAPPERS:
        return None
    known = locals_of(frame)
    if place[0] == "jax._src.pmap":
        outer = inspect.getclosurevars(known["infer_params"]).nonlocals
        function = outer["wrapped_fun"].f if "wrapped_fun" in outer else outer["fun"]
    else:
        function = known["self"].__wrapped__
    differentiated = [known["x"]] if "x" in known else []  # `filter_grad` has split it off
    return function, [*differentiated, *known["args"]], known["kwargs"]


def is_jitted_by_flax(target: object) -> bool:
    is_of_flax = "flax" in sys.modules and type(target).__module__.startswith("flax.")
    return is_of_flax and isinstance(getattr(target, "jitted_fn", None), Jitted)


def forget_keras_state(model: Any) -> None:
    """On its way out, `fit` would put back the arrays that it has donated."""
    model._jax_state_synced = True
