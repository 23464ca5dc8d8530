"""Finds the values that stand in for a model's own: shared initializers and LoRA adapters.

The runtime does not list either. So a probe, a model with no nodes and an empty initializer of
each name, is run with the program's options, and what comes out changed was overridden.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import onnx
import onnxruntime
from onnx import helper

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.replay.options import (
    CPU,
    CallOptions,
    borrowed,
    entries_only,
    own_session,
)

_UNTOUCHED = [0] * 7  # a shape that no weight has


class Overrides:
    def __init__(self, session: Any, model: Model) -> None:
        self._session = session
        self._model = model

    def shared(self) -> dict[str, Any]:
        """OrtValues by ONNX name, from `add_initializer`. The program may change them in place."""
        return self._shared_probe(None)

    def adapted(self, call: CallOptions) -> tuple[dict[str, Any], Any]:
        """The active adapters' OrtValues by ONNX name, and RunOptions that are without them.

        They are fed instead, since a segment refuses an adapter for an input that it lacks.
        """
        try:
            values = self._adapter_probe(call.given) if call.given else {}
        except Exception as error:
            if "INVALID_ARGUMENT" not in str(error):
                raise
            values = {}  # options that the program's own session refuses too
        if not values:
            return {}, call.given
        return values if call.takes_adapters else {}, entries_only(call.given)

    @cached_property
    def _shared_probe(self) -> Callable[[Any], dict[str, Any]]:
        elements: dict[str, int] = {}
        for block in self._model.outline.top.blocks():
            elements |= {each.name: each.data_type for each in block.proto.initializer}
            for node in block.proto.node:  # the runtime makes initializers of these too
                if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                    elements[node.output[0]] = node.attribute[0].t.data_type
        options = self._session.get_session_options()
        found = self._probe(elements, options)(None)
        return self._probe({name: elements[name] for name in found}, options)

    @cached_property
    def _adapter_probe(self) -> Callable[[Any], dict[str, Any]]:
        inputs = self._model.proto.graph.input
        elements = {each.name: each.type.tensor_type.elem_type for each in inputs}
        return self._probe(elements, onnxruntime.SessionOptions())

    def _probe(self, elements: Mapping[str, int], options: Any) -> Callable[[Any], dict[str, Any]]:
        names = [name for name, element in elements.items() if element]
        if not names:
            return lambda _: {}
        infos = [helper.make_tensor_value_info(name, elements[name], None) for name in names]
        empty = [onnx.TensorProto(name=n, data_type=elements[n], dims=_UNTOUCHED) for n in names]
        proto = onnx.ModelProto(
            ir_version=max(self._model.proto.ir_version, 4),  # the first that lets feeds override
            opset_import=self._model.proto.opset_import,
            graph=helper.make_graph([], "probe", infos, infos, empty),
        )
        with borrowed(options, intra_op_num_threads=1):
            session = own_session(proto.SerializeToString(), options, CPU)

        def read(run_options: Any) -> dict[str, Any]:
            run = onnxruntime.InferenceSession.run_with_ort_values
            pairs = zip(names, run(session, names, {}, run_options), strict=True)
            return {name: value for name, value in pairs if value.shape() != _UNTOUCHED}

        return read
