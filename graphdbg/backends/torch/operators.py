"""What an operator's schema says, worked out once."""

from functools import cache
from typing import Any, NamedTuple

from graphdbg.backends.torch import private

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
    arguments: tuple[str, ...]
    takes_values: frozenset[str]
    """The arguments in which a Python number stands for a tensor."""
    written: tuple[int, ...]
    """Places in `arguments`."""
    is_view: bool
    is_batch_norm: bool
    leaves_uninitialized: bool

    def written_in(self, values: Any) -> tuple[int, ...]:
        if (
            self.is_batch_norm and values[5]
        ):  # in training it updates statistics, and does not say so
            return (3, 4)
        return self.written if len(values) > max(self.written, default=0) else ()


@cache
def operator_of(op: Any) -> Operator:
    schema = private.schema_of(op)
    if schema is None:
        return Operator(op.name(), (), frozenset(), (), False, False, False)
    namespace, _, name = schema.name.rpartition("::")
    arguments = schema.arguments
    written = tuple(
        k for k, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
    )
    if namespace == "c10d" and name.endswith("_") and not written:
        written = (0,)  # a collective writes its first argument, and does not say so
    return Operator(
        name=name,
        arguments=tuple(each.name for each in arguments),
        takes_values=frozenset(
            each.name
            for each in arguments
            if str(each.type) in _VALUE_TYPES and not each.kwarg_only
        ),
        written=written,
        is_view=bool(op.is_view),
        is_batch_norm=name in _BATCH_NORMS,
        leaves_uninitialized=name in _UNINITIALIZED,
    )
