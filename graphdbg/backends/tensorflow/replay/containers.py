"""Stacks and tensor arrays, which carry values across the iterations of v1 loops.

Their kernels keep state that lasts for one session run, so a replay models them instead.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.values import Array

Source = tuple[str, int] | None
"""The tensor and iteration that a value was taken from."""

_FLOW = np.zeros((), np.float32)
_NO_LENGTHS = np.zeros(0, np.int64)


@dataclass
class _TensorArray:
    size: int
    element_shape: Any
    items: dict[int, tuple[Array, Source]] = field(default_factory=dict)
    gradients: dict[bytes, "_TensorArray"] = field(default_factory=dict)
    primal: "_TensorArray | None" = None

    def write(self, index: int, value: Array, source: Source) -> None:
        if index in self.items:  # only a gradient's array allows this, and it adds up
            value, source = self.items[index][0] + value, None
        self.items[index] = (value, source)
        self.size = max(self.size, index + 1)

    def read(self, index: int) -> tuple[Array, Source]:
        if index in self.items:
            return self.items[index]
        like = self.primal.read(index)[0] if self.primal else next(iter(self.items.values()))[0]
        return np.zeros_like(like), None


def is_container_op(instruction: Instruction) -> bool:
    return instruction.role is OpRole.PURE and instruction.type.startswith(("TensorArray", "Stack"))


def run_container_op(op: Any, inputs: list[Any], sources: list[Source]) -> tuple[list[Any], Source]:
    """The op's outputs, and where the first came from if it was only kept and handed back."""
    if op.type == "StackV2":
        return [[]], None
    if op.type == "TensorArrayV3":
        return [_TensorArray(int(to_array(inputs[0])), op.get_attr("element_shape")), _FLOW], None
    # The gradient of a nested loop keeps the inner loop's arrays on a stack.
    given: list[Any] = [x if isinstance(x, _TensorArray | list) else to_array(x) for x in inputs]
    container, *rest = given
    match op.type[:-2]:
        case "StackPush":
            container.append((rest[0], sources[1]))
            return [rest[0]], sources[1]
        case "StackPop":
            value, source = container.pop()
            return [value], source
        case "TensorArrayRead":
            value, source = container.read(int(rest[0]))
            return [value], source
        case "TensorArrayGather" if not rest[0].size:
            return [_no_elements(op, container.element_shape, op.get_attr("element_shape"))], None
        case "TensorArrayConcat" if not container.size:
            return [_no_elements(op, op.get_attr("element_shape_except0")), _NO_LENGTHS], None
        case "TensorArrayGather":
            return [np.stack([container.read(int(index))[0] for index in rest[0]])], None
        case "TensorArrayConcat":
            parts = [container.read(index)[0] for index in range(container.size)]
            return [np.concatenate(parts), np.array(list(map(len, parts)), np.int64)], None
        case "TensorArraySize":
            return [np.array(container.size, np.int32)], None
        case "TensorArrayGrad":
            new = _TensorArray(container.size, container.element_shape, primal=container)
            return [container.gradients.setdefault(op.get_attr("source"), new), _FLOW], None
        case "TensorArrayWrite":
            container.write(int(rest[0]), rest[1], sources[2])
        case "TensorArrayScatter":
            for row, index in enumerate(rest[0]):
                container.write(int(index), rest[1][row, ...], None)
        case "TensorArraySplit":
            for index, part in enumerate(np.split(rest[0], np.cumsum(rest[1])[:-1])):
                container.write(index, part, None)
        case "TensorArrayClose" | "StackClose":
            return [], None
        case _:
            raise NotImplementedError(op.type)
    return [_FLOW], None


def _no_elements(op: Any, *element_shapes: Any) -> Array:
    """What an array gives after a loop of no iterations."""
    shape = next(each for each in map(tf.TensorShape, element_shapes) if each.is_fully_defined())
    return np.zeros([0, *shape], op.get_attr("dtype").as_numpy_dtype)
