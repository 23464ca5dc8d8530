"""Runs single ops eagerly, on copies of the variables, so that the program's state is safe."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.program import Instruction, Role
from graphdbg.model.values import Array, as_array

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # the name that TensorFlow makes unique
_RESOURCE_FORMS = {"AssignAdd": "AssignAddVariableOp", "AssignSub": "AssignSubVariableOp"}


def to_array(value: Any) -> Array:
    """A fetched or eager value as an array. A quantized one becomes its integers."""
    if type(value) is not np.ndarray:
        value = as_array(value.numpy() if isinstance(value, tf.Tensor) else value)
    if value.dtype.names:
        return value[value.dtype.names[0]]  # type: ignore[no-any-return]
    return value  # type: ignore[no-any-return]


def _eager(value: Any, dtype: Any) -> Any:
    if isinstance(value, tf.Tensor):
        return value
    if dtype.is_quantized:
        return tf.bitcast(tf.convert_to_tensor(value), dtype.base_dtype)
    # A copy, since a kernel may reuse its input's memory.
    return tf.constant(value if value.ndim else value[()], dtype.base_dtype)


class Kernels:
    def __init__(self) -> None:
        self._attributes: dict[Instruction, dict[str, Any]] = {}

    def run(self, instruction: Instruction, inputs: Sequence[Any]) -> list[Any]:
        op = instruction.op
        eager = [
            _eager(value, tensor.dtype) for value, tensor in zip(inputs, op.inputs, strict=True)
        ]
        return list(
            private.run_kernel(op.type, len(instruction.outputs), eager, self._attrs(instruction))
        )

    def run_on_variables(
        self, instruction: Instruction, inputs: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """`inputs` has values in place of the variables. Returns outputs, and their new values."""
        op = instruction.op
        eager, handles = [], []
        for position, (value, tensor) in enumerate(zip(inputs, op.inputs, strict=True)):
            if position in instruction.variables:
                value = tf.convert_to_tensor(value)
                handle = tf.raw_ops.VarHandleOp(
                    dtype=value.dtype, shape=value.shape, shared_name=_ANONYMOUS
                )
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)
                handles.append((handle, value.dtype))
                eager.append(handle)
            else:
                eager.append(_eager(value, tensor.dtype))
        op_type, output_count, attrs = op.type, len(instruction.outputs), self._attrs(instruction)
        if private.is_ref(op.inputs[0].dtype):  # eager execution has only the resource forms
            op_type = _RESOURCE_FORMS.get(op_type, f"Resource{op_type}")
            definition = private.op_definition(op_type)
            offered = {"dtype": attrs.get("T"), **attrs}
            attrs = {
                each.name: offered[each.name] for each in definition.attr if each.name in offered
            }
            output_count = len(definition.output_arg)
        outputs = list(private.run_kernel(op_type, output_count, eager, attrs))
        if instruction.role is Role.READ:
            return outputs, []
        return outputs, [tf.raw_ops.ReadVariableOp(resource=h, dtype=dtype) for h, dtype in handles]

    def _attrs(self, instruction: Instruction) -> dict[str, Any]:
        if instruction not in self._attributes:
            op = instruction.op
            given = op.node_def.attr
            attrs = {
                each.name: op.get_attr(each.name) for each in op.op_def.attr if each.name in given
            }
            if instruction.role is Role.EXTERNAL:
                # A seeded kernel is cached, and would share its stream with the program's own.
                attrs.update({key: 0 for key in ("seed", "seed2") if key in attrs})
            self._attributes[instruction] = {key: _plain(value) for key, value in attrs.items()}
        return self._attributes[instruction]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    if hasattr(value, "unknown_rank"):
        return None if value.unknown_rank else [dimension.size for dimension in value.dim]
    return value
