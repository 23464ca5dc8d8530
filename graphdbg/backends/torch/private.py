"""Every use of PyTorch's private API. Each has a test in test_private.py."""

import sys
from typing import Any

import torch
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_optimizer_step
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten_with_path, tree_leaves

__all__ = ["before_optimizer_step", "tree_leaves"]

MODULE_CALL = torch.nn.Module._call_impl.__code__
next_sequence_number = torch.autograd._get_sequence_nr
running_backward_node = torch._C._current_autograd_node
MAKE_GRADS = torch.autograd._make_grads.__code__
OPTIMIZER_FILE = sys.modules["torch.optim.optimizer"].__file__
CHECKPOINT_FILE = torch.utils.checkpoint.__file__
COLLECTIVES_FILE = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "__file__", None)
SCALER_FILE = torch.amp.grad_scaler.__file__
_COPY_SLICES = torch._C._functions.CopySlices


class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled while we watch, so that wrapper would be pure cost


def forward_sequence_number(backward_node: Any) -> int:
    # A write to a view wraps the op's own node in another, made just after it.
    return int(backward_node._sequence_nr() - (type(backward_node) is _COPY_SLICES))


def schema_of(op: Any) -> Any:
    """None for a higher-order op such as cond."""
    return getattr(op, "_schema", None)


def is_composite(op: Any) -> bool:
    """Whether it is made of other ops. A mode meets such a one whole only in inference mode."""
    return bool(op._can_decompose())


def callable_of(op: Any) -> Any:
    """The op, less a Python wrapper that only passes the call on."""
    return op._op if type(op) is torch._ops.OpOverload else op


def named_leaves(name: str, nest: Any) -> list[tuple[str, Any]]:
    """`batch.image` for `batch["image"]`, and `batch.0` for `batch[0]`."""
    found = []
    for path, leaf in tree_flatten_with_path(nest)[0]:
        keys = (str(key).strip("[].'") for key in path)
        found.append((".".join([name, *keys]), leaf))
    return found
