"""An IO binding that can tell what is bound to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from graphdbg.backends.onnx import private
from graphdbg.backends.onnx.values import at_address, dtype_of, element_of
from graphdbg.model.errors import GraphdbgError


class _Address(NamedTuple):
    device: str
    shape: Sequence[int]
    pointer: int


class Binding(onnxruntime.IOBinding):  # type: ignore[misc]
    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, int | None] = {}
        """The address of each output's buffer, where the program gave one."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, arr_on_cpu)
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)
        self.inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        self.inputs[name] = _Address(device_type, tuple(shape), buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        super().bind_output(name, device_type, device_id, element_type, shape, buffer_ptr)
        self.outputs[name] = buffer_ptr

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_output(name, ortvalue)
        self.outputs[name] = _address_of(ortvalue)

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self.outputs.clear()


def output_names(binding: Any) -> list[str]:
    return list(binding.outputs) if isinstance(binding, Binding) else private.bound_outputs(binding)


def overwrites_an_input(binding: Any) -> bool:
    if not isinstance(binding, Binding):
        return False
    written = set(binding.outputs.values()) - {None}
    return bool(written) and not written.isdisjoint(map(_address_of, binding.inputs.values()))


def bound_feeds(binding: Any, types: dict[str, str]) -> dict[str, Any]:
    inputs = binding.inputs if isinstance(binding, Binding) else private.bound_inputs(binding)
    feeds = {}
    for name, value in inputs.items():
        if isinstance(value, _Address) and value.device == "cpu":
            value = at_address(value.pointer, dtype_of(element_of(types[name])), value.shape)
        elif value is None or isinstance(value, _Address):
            raise GraphdbgError(
                f"Input {name} is bound by an address that cannot be read. Use "
                "bind_ortvalue_input, on a binding from the wrapped session's io_binding()."
            )
        feeds[name] = value
    return feeds


def _address_of(value: Any) -> int | None:
    if isinstance(value, _Address):
        return value.pointer
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return value.data_ptr() if value.is_tensor() else None
