"""Some consecutive nodes of the model, as a session that gives the values inside."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.outline import Instruction
from graphdbg.backends.onnx.replay.options import run_with, session_like
from graphdbg.backends.onnx.values import element_of, is_native, is_small_float, readable
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.values import Array

_FEW_NODES = 16


@dataclass(frozen=True)
class Query:
    """What is asked of the model."""

    wanted: Set[str] | None = None
    """Tensors, or None for all. Nodes that lead to none of them are left out."""
    sized: Set[str] = frozenset()
    """Wanted tensors that give their number of elements in place of their value."""
    summed: Set[str] = frozenset()
    """Wanted tensors that may give the sum of their magnitudes, which shows a NaN as well."""
    replaced: Mapping[str, Any] = field(default_factory=dict)
    cuts: Set[str] = frozenset()
    """Nodes with which a segment must end."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Attributes for the SessionOptions."""

    def wants(self, tensor: str) -> bool:
        return self.wanted is None or tensor in self.wanted


class UnloadableError(GraphdbgError):
    """The runtime refuses a segment."""


class Segment:
    """Its session is made at the first run, when the types of its inputs are known."""

    def __init__(
        self,
        original: Any,
        model: Model,
        query: Query,
        instructions: Sequence[Instruction],
        passed_on: Set[str],
    ) -> None:
        """`passed_on` has the tensors that must come out whole. One may be a weight."""
        self.instructions = instructions
        self._original, self._model, self._query = original, model, query
        names = model.outline.names
        made = {tensor for each in instructions for tensor in each.outputs}
        read = {tensor for each in instructions for tensor in each.reads} | passed_on
        self._inputs = {names[tensor]: tensor for tensor in sorted(read - made)}
        wanted = set(filter(query.wants, made))
        self._reduced = {x: f"graphdbg.{x}" for x in wanted & (query.sized | query.summed)}
        self._whole = {x: names[x] for x in (wanted - self._reduced.keys()) | passed_on}
        self._session: Any = None

    def run(self, values: Mapping[str, Any], options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values and the sizes or sums, each by tensor."""
        feeds = {name: values[x] for name, x in self._inputs.items() if x in values}
        if self._session is None:
            self._open(feeds)
        names = [*self._whole.values(), *self._reduced.values()]
        # OrtValues can hold any dtype, and pass a sequence on with no copy. They take no strings.
        if self._exotic | self._sequences and all(map(_fits_an_ort_value, feeds.values())):
            feeds = {name: _as_ort_value(each) for name, each in feeds.items()}
            results = run_with(self._session, names, feeds, options, "run_with_ort_values")
            found = dict(zip(names, map(_unwrapped, results), strict=True))
        else:
            names = [each for each in names if each not in self._exotic]
            results = run_with(self._session, names, feedable(feeds), options) if names else []
            found = dict(zip(names, results, strict=True))
        return (
            {tensor: found.get(name) for tensor, name in self._whole.items()},
            {tensor: found[name] for tensor, name in self._reduced.items()},
        )

    def _open(self, feeds: Mapping[str, Any]) -> None:
        model, settings = self._model, dict(self._query.settings)
        if model.has_bodies and len(self.instructions) < _FEW_NODES:
            settings["intra_op_num_threads"] = 1  # there may be hundreds, each with its threads
        proto = onnx.ModelProto(
            ir_version=max(model.proto.ir_version, 4),  # before, each weight had to be an input
            opset_import=model.proto.opset_import,
            functions=model.proto.functions,
        )
        proto.graph.name = "segment"
        self._add_inputs(proto.graph, feeds)
        self._add_nodes(proto.graph)
        try:
            session = session_like(self._original, proto, model.weights_folder, **settings)
        except Exception as error:
            raise UnloadableError(f"The second session does not load: {error}") from error
        # Only the runtime knows the type of every value, its own ops' included.
        types = {each.name: each.type for each in session.get_outputs()}
        self._sequences = {name for name, kind in types.items() if kind.startswith("seq(tensor")}
        self._exotic = {name for name, kind in types.items() if not is_native(element_of(kind))}
        self._session = session

    def _add_inputs(self, graph: Any, feeds: Mapping[str, Any]) -> None:
        outline = self._model.outline
        for name, tensor in self._inputs.items():
            weight = None if tensor in self._query.replaced else outline.initializers.get(tensor)
            if isinstance(weight, TensorProto):
                graph.initializer.append(weight)
            elif weight is not None:
                graph.sparse_initializer.append(weight)
            stated = outline.types.get(tensor)
            is_no_tensor = stated is not None and not stated.HasField("tensor_type")
            if is_no_tensor or (tensor in outline.feeds and tensor not in self._query.replaced):
                graph.input.add(name=name, type=stated)
            elif weight is None:  # a loop may change the shape that was stated
                graph.input.add(name=name, type=_type_of(feeds[name]))

    def _add_nodes(self, graph: Any) -> None:
        for instruction in self.instructions:
            graph.node.append(instruction.proto)
            for tensor, name in instruction.outputs.items():
                if tensor in self._reduced:
                    graph.node.extend(self._reduction(tensor, name))
        for name in (*self._whole.values(), *self._reduced.values()):
            graph.output.add(name=name)

    def _reduction(self, tensor: str, name: str) -> list[Any]:
        result = self._reduced[tensor]
        if tensor in self._query.sized:
            return [helper.make_node("Size", [name], [result])]
        cast = helper.make_node("Cast", [name], [f"{result}.float"], to=TensorProto.FLOAT)
        return [cast, helper.make_node("ReduceL1", cast.output, [result], keepdims=0)]


def _type_of(value: Any) -> Any:
    """The ONNX type of a tensor or a sequence, with no shape."""
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0]))
    if isinstance(value, np.ndarray):
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)
    element = TensorProto.DataType.Value(element_of(value.data_type()).upper())
    tensor = helper.make_tensor_type_proto(element, None)
    return tensor if value.is_tensor() else helper.make_sequence_type_proto(tensor)


def _fits_an_ort_value(value: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
    return is_numeric or isinstance(value, onnxruntime.OrtValue)


def _as_ort_value(value: Array | Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    bits = np.asarray(value, order="C").view(f"u{value.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element)


def _unwrapped(value: Any) -> Any:
    """An array, if one can hold it."""
    array = readable(value) if value.has_value() and value.is_tensor() else None
    return value if array is None else array


def feedable(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The runtime takes no array of bfloat16 or float8, so those become OrtValues."""
    arrays = ((name, x) for name, x in feeds.items() if isinstance(x, np.ndarray))
    odd = ((name, x) for name, x in arrays if x.dtype.isbuiltin != 1)
    return {**feeds, **{name: _as_ort_value(x) for name, x in odd if is_small_float(x.dtype.name)}}
