"""Every use of PyTorch's private API. Each has a test in test_private.py."""

import re
import sys
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from operator import attrgetter
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch._C._dynamo import eval_frame
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_transforms
from torch._guards import _TLS
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_post_hook as after_optimizer_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_optimizer_step
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["after_optimizer_step", "before_optimizer_step", "outside_transforms"]

_C = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])

FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MODULE_CALL = torch.nn.Module._call_impl.__code__
OPTIMIZER_FILE = sys.modules["torch.optim.optimizer"].__file__
CHECKPOINT_FILE = torch.utils.checkpoint.__file__
COLLECTIVES_FILE = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "__file__", None)
AUTOGRAD_FILES = (torch.autograd.graph.__file__, torch.autograd.function.__file__)
LOADER_FILE = torch.utils.data.dataloader.__file__
SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"
SCALER_FILES = (torch.amp.grad_scaler.__file__, "sharded_grad_scaler.py")

# Where graphdbg steps in, each as an owner and an attribute.
_APPLIES_IN_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
CUSTOM_FUNCTION = (
    torch.autograd.function._SingleLevelFunction if _APPLIES_IN_PYTHON else torch.autograd.Function,
    "apply",
)
"""The base class also hears an `apply` that was looked up earlier, but new releases skip it."""
BACKWARD_ENGINE = (torch.autograd, "_engine_run_backward")
BACKWARD = torch.autograd.graph._engine_run_backward
NEXT_BATCH = (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
DEVICE_GRAPHS = [torch.cuda.CUDAGraph, *filter(None, [getattr(torch.xpu, "XPUGraph", None)])]
UNHEARD_COLLECTIVES = [
    name
    for name, each in vars(torch.distributed).items()
    if re.fullmatch(r"(all_(gather|reduce|to_all)|reduce|broadcast|gather|scatter|recv)\w*", name)
    if type(each) is FunctionType and "object" not in name and torch.__version__ < "2.13"
]
COMPILER = "torch._dynamo"
PLAIN_MODULE_CALL = ("torch._dynamo.variables.nn_module", "unpatched_nn_module_call")
GRAPH_COMPILER = ("torch._dynamo.output_graph", "OutputGraph", "call_user_compiler")

EXPECTED = (
    (torch.Tensor, "_backward_hooks", "_base", "_is_zerotensor", "_use_count", "_version"),
    (torch.nn.Module, "_buffers", "_compiled_call_impl", "_modules", "_parameters"),
    (torch.amp.GradScaler, "_per_optimizer_states"),
    (torch._ops.OpOverload, "_can_decompose", "_op", "_schema"),
    (torch.autograd, "_engine_run_backward"),
    (torch.jit, "ScriptModule"),
)

next_sequence_number = torch.autograd._get_sequence_nr
running_backward_node = _C._current_autograd_node
any_autocast_enabled = _C._is_any_autocast_enabled
has_function_mode = _C._is_torch_function_mode_enabled
Unheard = _C.DisableTorchFunction
"""A block that is cheaper than `Quiet`, for work that asks about tensors and runs no op."""
has_storage = _C._has_storage
accelerator = _C._get_accelerator
"""The CPU if there is none. The public function may start the driver, which breaks `fork`."""
storage_key: Callable[[Any], int] = _C._storage_id
count_users: Callable[[int], int] = getattr(_C, "_storage_Use_Count", lambda key: 0)
"""By a `storage_key`: the tensors on that storage, and its Python object if it has one.

Before 2.8 a build for the CPU cannot tell, and it gives 0.
"""
set_compiler_callback = eval_frame.set_eval_frame
"""Sets what dynamo does with new Python frames on this thread, and returns what it did."""

DEVICE_MODULE = torch.get_device_module(accelerator().type)
is_device_in_use: Callable[[], bool] = getattr(DEVICE_MODULE, "is_initialized", lambda: True)
_HAS_STREAMS = DEVICE_MODULE is not torch.cpu and hasattr(DEVICE_MODULE, "current_stream")
_CAN_CAPTURE = hasattr(DEVICE_MODULE, "is_current_stream_capturing")
_COPY_SLICES = _C._functions.CopySlices
_FAKE = _C._TorchDispatchModeKey.FAKE
_LAZY_KEYS = (_C.DispatchKey.Conjugate, _C.DispatchKey.Negative)


class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            # Before 2.8, an op such as `cond` needs a rule for each class of mode.
            for op in torch._ops._higher_order_ops.values():
                if type(self) not in op.python_key_table:
                    op.py_impl(type(self))(partial(_dispatch, op))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled while we watch, so that wrapper would be pure cost


def _dispatch(op: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(op, (), args, kwargs)


class _OpenQuiet(threading.local):
    block: "Quiet | None" = None


_open = _OpenQuiet()


class Quiet:
    """A block whose ops no mode, no `__torch_function__` and no autograd sees."""

    __slots__ = ("_guards", "_had_grad")

    def __enter__(self) -> None:
        if _open.block is None:
            # Inside `Unheard`, a block that is left late would switch the modes off for good.
            guards = [] if _C._is_torch_function_all_disabled() else [_C.DisableTorchFunction()]
            if _C._len_torch_dispatch_stack():
                guards.append(_C._DisableTorchDispatch())
            self._guards, self._had_grad = guards, _C.is_grad_enabled()
            _open.block = self
            for each in guards:
                each.__enter__()
            if self._had_grad:
                _C._set_grad_enabled(False)

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        # Each of these steps may be made twice, or without its counterpart.
        if _open.block is self:
            if self._had_grad:
                _C._set_grad_enabled(True)
            for each in self._guards:
                each.__exit__(None, None, None)
            _open.block = None


def quiet_clone(tensor: Any) -> Any:
    """Of a plain tensor, where no function mode hears it. Most need no `Quiet`."""
    if not (tensor.requires_grad or _C._len_torch_dispatch_stack()):
        return tensor.clone()
    with Quiet():
        return tensor.clone()


def is_quiet() -> bool:
    return _open.block is not None


def leave_quiet() -> None:
    """Ends a block whose own entry or exit was interrupted."""
    if _open.block is not None:
        Quiet.__exit__(_open.block)


def callable_of(op: Any) -> Any:
    """The op, less a Python wrapper that only passes the call on."""
    return op._op if type(op) is torch._ops.OpOverload else op


def call_op(op: Any, args: Any, kwargs: Any) -> Any:
    """From within a dispatch mode, where lazy conjugation is off and complex kernels go wrong."""
    allow = _C._SetExcludeDispatchKeyGuard
    with allow(_LAZY_KEYS[0], False), allow(_LAZY_KEYS[1], False):
        return callable_of(op)(*args, **kwargs)


class ModeStack:
    """One of this thread's two stacks of modes.

    Ours go to the bottom, since they come and go out of step with the program's `with` blocks.
    """

    def __init__(self, size: Any, at: Any, push: Any, pop: Any) -> None:
        self._size, self._at, self.push, self.pop = size, at, push, pop

    def modes(self) -> list[Any]:
        return list(map(self._at, range(self._size())))

    def top(self) -> Any:
        return self._at(size - 1) if (size := self._size()) else None

    def add(self, mode: Any) -> None:
        if not self._size():
            self.push(mode)
            return
        above: list[Any] = []
        # The default device's mode insists on the very bottom.
        while self._size() and not isinstance(self.top(), DeviceContext):
            above.append(self.pop())
        self.push(mode)
        while above:
            self.push(above.pop())

    def remove(self, mode: Any) -> bool:
        """Returns whether it was there. After an interrupt it may be there twice."""
        if self._size() == 1 and self._at(0) is mode:
            return self.pop() is mode
        was_there = False
        while self._size() and mode in self.modes():
            above, was_there = list(iter(self.pop, mode)), True
            while above:
                self.push(above.pop())
        return was_there


FUNCTION_MODES = ModeStack(
    _C._len_torch_function_stack,
    _C._get_function_stack_at,
    _C._push_on_torch_function_stack,
    _C._pop_torch_function_stack,
)
DISPATCH_MODES = ModeStack(
    _C._len_torch_dispatch_stack,
    _C._get_dispatch_stack_at,
    _C._push_on_torch_dispatch_stack,
    lambda: _C._pop_torch_dispatch_stack(None),
)


def only_function_mode() -> Any:
    """None unless just one is on."""
    is_alone = _C._is_torch_function_mode_enabled() and _C._len_torch_function_stack() == 1
    return _C._get_function_stack_at(0) if is_alone else None


def not_compiled(function: _Function) -> _Function:
    """Dynamo may inline the function, but never starts a graph of its own in it."""
    if hasattr(eval_frame, "set_code_exec_strategy"):
        action = vars(eval_frame)["_FrameAction"]
        strategy = vars(eval_frame)["_FrameExecStrategy"](action.SKIP, action.DEFAULT)
        vars(eval_frame)["set_code_exec_strategy"](function.__code__, strategy)
    else:  # before 2.7
        vars(eval_frame)["skip_code"](function.__code__)
    return function


def outside_graphs(function: _Function) -> _Function:
    """Dynamo breaks its graph to call the function, which it does not look into."""
    return torch._disable_dynamo(function)  # type: ignore[no-any-return]


def is_fake() -> bool:
    return _C._get_dispatch_mode(_FAKE) is not None


def is_building_a_graph() -> bool:
    """Whether ops are being exported, compiled or traced, and not run for their values."""
    is_faked = _C._len_torch_dispatch_stack() and is_fake()
    return bool(is_faked or _C._is_tracing() or _TLS.__dict__.get("tracing_context"))


def is_capturing() -> bool:
    """Whether kernels go into a CUDA graph or the like, where a check must neither run nor wait."""
    return bool(_CAN_CAPTURE and is_device_in_use() and DEVICE_MODULE.is_current_stream_capturing())


def current_stream() -> Any:
    """None if the accelerator is not in use, or has no streams."""
    return DEVICE_MODULE.current_stream() if _HAS_STREAMS and is_device_in_use() else None


def set_state(generator: Any, state: Any) -> None:
    """By way of a twin that shares its state, or cuDNN would seed the dropout of its RNNs anew."""
    with suppress(RuntimeError):  # only some devices' generators have one
        generator = getattr(generator, "graphsafe_get_state", lambda: generator)()
    generator.set_state(state)


def multiplies_in_tf32(is_a_convolution: bool) -> bool:
    """On a GPU. Since 2.9 the old switch raises if the program has used the new one."""
    switches = torch.backends.cudnn if is_a_convolution else torch.backends.cuda.matmul
    precision = getattr(getattr(switches, "conv", switches), "fp32_precision", None)
    return bool(precision == "tf32" if precision else switches.allow_tf32)


def in_function_transform() -> bool:
    """Of torch.func or of forward-mode AD, neither of which a call log hears begin."""
    is_forward_mode = forward_ad._current_level >= 0
    return bool(is_forward_mode or _C._are_functorch_transforms_active())


def is_plain_eager() -> bool:
    """Whether ops are run for their values, outside any transform, capture or backward pass."""
    return not (
        _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._current_graph_task_id() != -1
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _TLS.__dict__.get("tracing_context")
        or (_CAN_CAPTURE and is_capturing())
    )


def layers_of(tensor: Any) -> list[Any]:
    """A tensor in a transform, and then what it wraps, down to the plain one."""
    found = [tensor]
    while _C._functorch.is_functorch_wrapped_tensor(found[-1]):
        found.append(_C._functorch.get_unwrapped(found[-1]))
    return found


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def forward_sequence_number(backward_node: Any) -> int:
    # A write to a view wraps the op's own node in another, made just after it.
    number = int(backward_node._sequence_nr())
    return number - 1 if type(backward_node) is _COPY_SLICES else number


hooks_of: Callable[[Any], dict[int, Any]] = attrgetter("_backward_hooks")
"""Those that are given a weight's gradient, in order, or None. Autograd reads this very dict."""


def overflow_flags(scaler: Any, but_for: Container[int]) -> list[Any]:
    """Scalars that are not zero if a GradScaler has found a bad gradient since its last update.

    `but_for` has the ids of the optimizers to leave out.
    """
    states = (each for key, each in scaler._per_optimizer_states.items() if key not in but_for)
    return [flag for each in states for flag in each["found_inf_per_device"].values()]


def base_of(view: Any) -> Any:
    """None if it is no view."""
    return view._base


def count_owners(tensor: Any) -> int:
    """In C++: its Python object, and such as a graph that has saved it."""
    return int(tensor._use_count())


def version_of(tensor: Any) -> int:
    """It rises with each declared write, though not with one through `.data`."""
    return -1 if tensor.is_inference() else int(tensor._version)


def is_zeros(tensor: Any) -> bool:
    return bool(tensor._is_zerotensor())


def sparse_values(tensor: Any) -> Any:
    """Not as a view, since a further view would ask a sparse base for its strides."""
    return (tensor._values() if tensor.layout is torch.sparse_coo else tensor.values()).data


def norms(tensors: list[Any], order: float = 2) -> list[Any]:
    """Of tensors of one dtype and device, in a few kernel launches."""
    is_narrow = tensors[0].element_size() < 4
    return list(torch._foreach_norm(tensors, order, dtype=torch.float32 if is_narrow else None))


flattened = _C._nn.flatten_dense_tensors
"""Joins tensors of one dtype and device in a vector."""


def copies(tensors: list[Any]) -> list[Any]:
    """Of tensors of one dtype and device, in a few kernel launches."""
    made = list(map(torch.empty_like, tensors))
    torch._foreach_copy_(made, tensors)
    return made


def schema_of(op: Any) -> Any:
    """None for a higher-order op such as cond."""
    return getattr(op, "_schema", None)


def is_composite(op: Any) -> bool:
    """Whether it is made of other ops. A mode meets such a one whole only in inference mode."""
    return bool(op._can_decompose())


weights_of = attrgetter("_parameters", "_buffers")
"""A module's own parameters and buffers, each by name and perhaps None."""
submodules_of = attrgetter("_modules")


def with_parts(attributes: dict[str, Any], parameters: Any, buffers: Any) -> dict[str, Any]:
    """A module's `__dict__`, with other parameters and buffers."""
    return {**attributes, "_parameters": parameters, "_buffers": buffers}


@not_compiled
def compiled_from(module: Any) -> Any:
    """The module that `torch.compile` was given, or None."""
    submodules = vars(module).get("_modules")
    return submodules.get("_orig_mod") if type(submodules) is dict else None


def example_of(node: Any) -> Any:
    """The fake tensors that stand for what a node of dynamo's graph gives."""
    return node.meta.get("example_value")


def is_compiled(module: Any) -> bool:
    return compiled_from(module) is not None or bool(vars(module).get("_compiled_call_impl"))


PLAIN_CALL = torch.nn.Module._wrapped_call_impl
call_of: Callable[[Any], Any] = attrgetter("_call_impl")
compiled_call_of: Callable[[Any], Any] = attrgetter("_compiled_call_impl")
"""All that `PLAIN_CALL` does is call the second, or if that is None the first."""


def is_replica(module: Any) -> bool:
    """One of the copies that DataParallel runs on threads of its own."""
    return "_is_replica" in vars(module)


def is_ddp_sink(function_class: type) -> bool:
    """DistributedDataParallel's own function, which passes results on and talks to the reducer."""
    return function_class is getattr(torch.nn.parallel.distributed, "_DDPSink", None)


def is_in_a_job() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def collectives_made() -> int:
    """So far, on the default process group. 0 where that cannot be told."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def lightnings_logged_step(trainer: Any) -> int:
    """Its `global_step` counts the steps of every optimizer, and its loggers count batches."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def dynamos_tensor_methods() -> dict[str, Any]:
    """Its copy of Tensor's attributes, made when it was imported. Older releases have none."""
    module = sys.modules.get("torch._dynamo.variables.tensor")
    return getattr(module, "all_tensor_attrs", {})


def may_compile() -> bool:
    return COMPILER in sys.modules


def same_kind(tensor: Any, data: Any, requires_grad: bool) -> Any:
    """A new leaf on the memory of `data`, with the class and Python attributes of `tensor`."""
    made = torch.Tensor._make_subclass(type(tensor), data.data, requires_grad)
    vars(made).update(vars(tensor))
    return made
