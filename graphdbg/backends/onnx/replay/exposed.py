"""A session of graphdbg's own, made like the program's, that gives values from inside the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.replay.options import (
    UNOPTIMIZED,
    WEIGHTS_FOLDER,
    borrowed,
    configure,
    own_session,
    providers_like,
    run_with,
)
from graphdbg.backends.onnx.replay.rewrite import Exposure, Rewrite, unpack_flat_journals
from graphdbg.backends.onnx.values import dtype_of, element_of, is_native, is_small_float, readable


def session_like(
    original: Any, proto: Any, weights_folder: str, disabled: Sequence[str] = (), **settings: Any
) -> Any:
    """Of `proto`, with the original's options and providers. `disabled` names optimizer passes."""
    with borrowed(original.get_session_options(), **settings) as options:
        names, given = original.get_providers(), original.get_provider_options()
        providers = providers_like(names, given, options)
        if weights_folder:
            configure(options, WEIGHTS_FOLDER, weights_folder)
        # Idle threads that spin would take cores from the program's own session.
        configure(options, "session.intra_op.allow_spinning", "0")
        return own_session(
            proto.SerializeToString(),
            options,
            list(providers),
            provider_options=list(providers.values()),
            disabled_optimizers=list(disabled),
        )


class ExposedSession:
    def __init__(
        self, original: Any, model: Model, plan: Exposure, level: Any = UNOPTIMIZED
    ) -> None:
        self.notes: list[str] = []

        def opened(rewrite: Rewrite) -> Any:
            folder = model.weights_folder
            return session_like(original, rewrite.proto, folder, graph_optimization_level=level)

        rewrite = Rewrite(model, plan, {})
        self._session = opened(rewrite)
        # Only the runtime knows the type of every value, its own ops' included.
        types = {each.name: each.type for each in self._session.get_outputs()}
        exotic = {
            tensor: element_of(types[value])
            for tensor, value in rewrite.outputs.items()
            if types[value].startswith("tensor") and not is_native(element_of(types[value]))
        }
        if exotic:
            del self._session
            rewrite = Rewrite(model, plan, exotic)
            self._session = opened(rewrite)
        self._outputs, self._widened = rewrite.outputs, rewrite.widened
        self._journaled = rewrite.journaled
        self.tensors = frozenset(rewrite.outputs)

    def run(self, feeds: Mapping[str, Any], options: Any) -> dict[str, list[Any]]:
        """Each tensor's values, in order."""
        values = run_with(self._session, list(self._outputs.values()), feedable(feeds), options)
        executions: dict[str, list[Any]] = {
            tensor: value if tensor in self._journaled else [readable(value)]
            for tensor, value in zip(self._outputs, values, strict=True)
        }
        unpack_flat_journals(executions)
        for tensor, element in self._widened.items():
            executions[tensor] = [each.astype(dtype_of(element)) for each in executions[tensor]]
        return executions


def feedable(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The runtime takes no array of bfloat16 or float8, so those become OrtValues."""
    converted = dict(feeds)
    for name, value in feeds.items():
        if isinstance(value, np.ndarray) and is_small_float(value.dtype.name):
            element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            bits = np.array(value, order="C").view(f"u{value.itemsize}")
            converted[name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element)
    return converted
