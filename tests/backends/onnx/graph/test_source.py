import numpy as np
import pytest
from onnx import numpy_helper

from graphdbg.backends.onnx.graph.source import ModelSource
from graphdbg.backends.onnx.replay.buffers import tensors_in
from graphdbg.model.errors import GraphdbgError
from tests.backends.onnx.models import graph, model, node

LARGE = np.ones(100_000, np.float32)


@pytest.mark.parametrize("is_a_file", [False, True])
def test_only_the_data_of_large_tensors_is_left_out(is_a_file, tmp_path):
    branch = graph([node("Neg", "inner", "r")], [], ["r"], inner=LARGE)
    nodes = [
        node("Constant", "", "c", value=numpy_helper.from_array(LARGE)),
        node("If", "yes", "y", then_branch=branch, else_branch=branch),
        node("Elu", "x", "e", alpha=0.5),
    ]
    proto = model(nodes, large=LARGE, small=[1, 2], yes=np.bool_(True))
    data, path = proto.SerializeToString(), tmp_path / "model.onnx"
    path.write_bytes(data)
    source = ModelSource(str(path) if is_a_file else data)
    stripped = source.parsed(with_weights=False)
    assert stripped.ByteSize() < 1000
    for _, tensor in tensors_in(stripped.graph):
        if left_out := source.take_left_out(tensor):
            tensor.raw_data = left_out
    assert stripped == proto
    assert source.parsed(with_weights=True).SerializeToString() == data


@pytest.mark.parametrize("data", [b"\xff" * 30, b"\x3a\x7f short", b"\x3a"])
def test_what_is_no_model_is_refused(data):
    with pytest.raises(GraphdbgError, match="cannot be read"):
        ModelSource(data).parsed(with_weights=False)
