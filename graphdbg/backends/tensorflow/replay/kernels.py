"""Runs single ops eagerly, on copies of the variables, so that the program's state is safe."""

import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.model.run import Timing

_RESOURCE_FORMS = {"AssignAdd": "AssignAddVariableOp", "AssignSub": "AssignSubVariableOp"}


def _eager(value: Any, dtype: Any) -> Any:
    if isinstance(value, tf.Tensor):
        return value
    if dtype.is_quantized:
        return tf.bitcast(tf.convert_to_tensor(value), dtype.base_dtype)
    # A copy, since a kernel may reuse its input's memory.
    return tf.constant(value if value.ndim else value[()], dtype.base_dtype)


class Kernels:
    def __init__(self, is_timed: bool = False) -> None:
        self._attributes: dict[Instruction, dict[str, Any]] = {}
        self._started = time.perf_counter() if is_timed else None
        self.timings: list[Timing] = []

    def run(self, instruction: Instruction, inputs: Sequence[Any]) -> list[Any]:
        if self._started is None:
            return self._run(instruction, inputs)
        start, outputs = time.perf_counter(), self._run(instruction, inputs)
        offset, took = (start - self._started) * 1e6, (time.perf_counter() - start) * 1e6
        self.timings.append(Timing(instruction.name, instruction.type, "host", offset, took, took))
        return outputs

    def _run(self, instruction: Instruction, inputs: Sequence[Any]) -> list[Any]:
        op = instruction.op
        eager = [_eager(value, x.dtype) for value, x in zip(inputs, op.inputs, strict=True)]
        # XLA draws other numbers from a seed, and gives a value where the plain kernel raises.
        if instruction.is_compiled and "Random" in op.type and not private.is_stateful(op):
            return _run_compiled(op, eager)
        try:
            return private.run_kernel(op.type, len(op.outputs), eager, self._attrs(instruction))
        except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
            if not instruction.is_compiled:
                raise
        return _run_compiled(op, eager)

    def run_on_variables(
        self, instruction: Instruction, inputs: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """`inputs` has values in place of the variables. Returns outputs, and their new values."""
        op = instruction.op
        eager, handles = [], []
        for position, (value, tensor) in enumerate(zip(inputs, op.inputs, strict=True)):
            if position in instruction.variables:
                value = tf.convert_to_tensor(value)
                handle = private.scratch_variable(value)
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
            attrs = {x.name: offered[x.name] for x in definition.attr if x.name in offered}
            output_count = len(definition.output_arg)
        outputs = private.run_kernel(op_type, output_count, eager, attrs)
        if instruction.role is OpRole.READ:
            return outputs, []
        return outputs, [tf.raw_ops.ReadVariableOp(resource=h, dtype=dtype) for h, dtype in handles]

    def _attrs(self, instruction: Instruction) -> dict[str, Any]:
        if instruction not in self._attributes:
            op, given = instruction.op, instruction.op.node_def.attr
            attrs = {x.name: op.get_attr(x.name) for x in op.op_def.attr if x.name in given}
            if instruction.role is OpRole.EXTERNAL:
                # A seeded kernel is cached, and would share its stream with the program's own.
                attrs.update({key: 0 for key in ("seed", "seed2") if key in attrs})
            self._attributes[instruction] = {key: _plain(value) for key, value in attrs.items()}
        return self._attributes[instruction]


def _run_compiled(op: Any, inputs: Sequence[Any]) -> list[Any]:
    def alone() -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        given = [graph.capture(each) for each in inputs]
        return list(graph.create_op(op.type, given, attrs=dict(op.node_def.attr)).outputs)

    return tf.function(alone, autograph=False, jit_compile=True)()  # type: ignore[no-any-return]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    if hasattr(value, "unknown_rank"):
        return None if value.unknown_rank else [dimension.size for dimension in value.dim]
    return value
