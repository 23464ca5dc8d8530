"""What an operator's schema says, worked out once."""

import re
from functools import cache
from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import private
from graphdbg.backends.torch.ops import POINTWISE, meaning_of
from graphdbg.model.graph import Node, Schema
from graphdbg.model.ops import Meaning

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
CUDNN_RNN = "_cudnn_rnn"
_UNDECLARED_WRITES = {
    **dict.fromkeys(
        [
            "batch_norm",
            "cudnn_batch_norm",
            "instance_norm",
            "miopen_batch_norm",
            "native_batch_norm",
        ],
        ((3, 4), 5),
    ),
    **dict.fromkeys(
        ["batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"], ((3, 4), 0)
    ),
    "batch_norm_update_stats": ((1, 2), 0),
    CUDNN_RNN: ((15,), 11),
}
"""The places of running statistics or a random state, and of the switch for the writes."""
_PARTIAL_WRITERS = frozenset(
    ["index_add_", "index_copy_", "index_fill_", "index_put_", "_index_put_impl_", "scatter_",
     "scatter_add_", "masked_scatter_"]
)  # fmt: skip
_PRODUCTS = re.compile(r"(mm_?|matmul|^linear|_rnn(_backward)?)$|conv(olution|_transpose|\dd)")
_WITH_WORKSPACES = re.compile(r"(flash|efficient|cudnn)_attention(_for_cpu|_forward)?$|^_ctc_loss$")
_VALUE_TYPES = frozenset(["Tensor", "number", "Optional[number]", "List[number]"])


class Operator(NamedTuple):
    name: str
    namespace: str
    tags: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    takes_values: frozenset[str] = frozenset()
    """The arguments in which a Python number stands for a tensor."""
    written: tuple[int, ...] = ()
    """Places in `arguments`."""
    written_unless: int = 0
    """The place of a switch that turns the writes off; 0 for none."""
    write_only: tuple[int, ...] = ()
    """The places of `out` arguments."""
    is_view: bool = False
    leaves_uninitialized: bool = False
    writes_a_part: bool = False
    draws: bool = False
    is_a_product: bool = False
    """Of matrices, or a convolution."""
    has_workspaces: bool = False
    """Its later results serve only its gradient, and may be padded with infinities."""

    def written_in(self, values: Any) -> tuple[int, ...]:
        if not self.written or (self.written_unless and not values[self.written_unless]):
            return ()
        return tuple(place for place in self.written if place < len(values))


_known: dict[int, tuple[Operator, Any]] = {}
"""By id, since an op's own hash runs Python. Holding the op keeps its id from being reused."""


def operator_of(op: Any) -> Operator:
    known = _known.get(id(op))
    if known is None:
        known = _known[id(op)] = (_from_schema(op), op)
    return known[0]


@cache
def meaning_of_operator(operator: Operator) -> Meaning:
    """As if each of its arguments were a tensor."""
    schema = Schema(operator.namespace, 0, (), operator.tags)
    return meaning_of(Node("", operator.name, ("",) * len(operator.arguments), schema=schema))


def _from_schema(op: Any) -> Operator:
    schema = private.schema_of(op)
    if schema is None:
        return Operator(op.name(), "higher_order")
    namespace, _, name = schema.name.rpartition("::")
    arguments = schema.arguments
    written = tuple(
        k for k, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
    )
    if namespace == "c10d" and name.endswith("_") and not written:
        written = (0,)  # a collective writes its first argument, and does not say so
    switch = 0
    if namespace == "aten" and name in _UNDECLARED_WRITES:
        written, switch = _UNDECLARED_WRITES[name]
    return Operator(
        name=name,
        namespace=namespace,
        tags=(POINTWISE,) if torch.Tag.pointwise in op.tags else (),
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
        writes_a_part=namespace == "aten" and name in _PARTIAL_WRITERS,
        draws=torch.Tag.nondeterministic_seeded in op.tags,
        is_a_product=namespace == "aten" and bool(_PRODUCTS.search(name)),
        has_workspaces=namespace == "aten" and bool(_WITH_WORKSPACES.search(name)),
        written_unless=switch,
        leaves_uninitialized=namespace == "aten" and name in _UNINITIALIZED,
    )
