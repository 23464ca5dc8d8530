"""Weights that a run does not show as they are."""

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import graphdbg
from graphdbg.analysis.compare.verdict import verdict_on
from graphdbg.backends.onnx.graph import model as onnx_model
from tests.backends.onnx.models import model, node

W1, W2, X = np.float32(np.random.default_rng(0).normal(size=(3, 64, 64)) / 8)


def two_layers(activation="Relu", scale=1):
    nodes = [node("MatMul", "x w1", "a"), node(activation, "a", "b"), node("MatMul", "b w2", "y")]
    return model(nodes, w1=W1, w2=W2 * scale)


def run_of(source, root):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    graphdbg.record(onnxruntime.InferenceSession(source), root).run(None, {"x": X})
    return graphdbg.open_dump(root).latest


def in_four_bits(proto):
    quantizer = MatMulNBitsQuantizer(proto, block_size=32)
    quantizer.process()
    return quantizer.model.model


def test_the_rounding_of_four_bit_weights_is_allowed_for():
    original = run_of(two_layers(), "original")
    assert verdict_on(original, run_of(in_four_bits(two_layers()), "healthy")).place is None
    wrong = run_of(in_four_bits(two_layers("Abs")), "wrong")
    assert verdict_on(original, wrong).as_json()["first"]["b"]["op_type"] == "Abs"
    doubled = run_of(in_four_bits(two_layers(scale=2)), "doubled")
    assert verdict_on(original, doubled).as_json()["first"]["b"]["op_type"] == "MatMulNBits"


def test_a_weight_that_was_not_kept_is_named_beside_its_op(monkeypatch):
    monkeypatch.setattr(onnx_model, "_KEPT_EXTERNAL_BYTES", 0)
    onnx.save(two_layers(scale=2), "model.onnx", save_as_external_data=True)
    verdict = verdict_on(run_of(two_layers(), "a"), run_of("model.onnx", "b"))
    assert verdict.notes == ["B: w2 was not kept, and may be what differs."]
