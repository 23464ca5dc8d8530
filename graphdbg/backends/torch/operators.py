"""What an operator's schema says, worked out once."""

from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import private
from graphdbg.backends.torch.ops import POINTWISE

_UNINITIALIZED = frozenset(
    [
        "empty",
        "empty_like",
        "empty_strided",
        "empty_permuted",
        "new_empty",
        "new_empty_strided",
        "resize_",
    ]
)
_BATCH_NORMS = frozenset(
    ["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm"]
)
_VALUE_TYPES = frozenset(["Tensor", "number", "Optional[number]", "List[number]"])


class Operator(NamedTuple):
    name: str
    namespace: str
    tags: tuple[str, ...]
    call: Any
    arguments: tuple[str, ...]
    takes_values: frozenset[str]
    """The arguments in which a Python number stands for a tensor."""
    written: tuple[int, ...]
    """Places in `arguments`."""
    write_only: tuple[int, ...]
    """The places of `out` arguments."""
    is_view: bool
    is_batch_norm: bool
    leaves_uninitialized: bool

    def written_in(self, values: Any) -> tuple[int, ...]:
        if (
            self.is_batch_norm and values[5]
        ):  # in training it updates statistics, and does not say so
            return (3, 4)
        return self.written if self.written and len(values) > self.written[-1] else ()


_known: dict[int, tuple[Operator, Any]] = {}
"""By id, since an op's own hash runs Python. Holding the op keeps its id from being reused."""


def operator_of(op: Any) -> Operator:
    known = _known.get(id(op))
    if known is None:
        known = _known[id(op)] = (_from_schema(op), op)
    return known[0]


def _from_schema(op: Any) -> Operator:
    schema = private.schema_of(op)
    if schema is None:
        return Operator(
            op.name(), "higher_order", (), op, (), frozenset(), (), (), False, False, False
        )
    namespace, _, name = schema.name.rpartition("::")
    arguments = schema.arguments
    written = tuple(
        k for k, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
    )
    if namespace == "c10d" and name.endswith("_") and not written:
        written = (0,)  # a collective writes its first argument, and does not say so
    return Operator(
        name=name,
        namespace=namespace,
        tags=(POINTWISE,) if torch.Tag.pointwise in op.tags else (),
        call=private.callable_of(op),
        arguments=tuple(each.name for each in arguments),
        takes_values=frozenset(
            each.name
            for each in arguments
            if str(each.type) in _VALUE_TYPES and not each.kwarg_only
        ),
        written=written,
        write_only=tuple(k for k, each in enumerate(arguments) if each.is_out),
        # One such as `to` or `reshape` gives a view only if it need not copy.
        is_view=bool(op.is_view) and not private.is_composite(op),
        is_batch_norm=namespace == "aten" and name in _BATCH_NORMS,
        leaves_uninitialized=namespace == "aten" and name in _UNINITIALIZED,
    )
