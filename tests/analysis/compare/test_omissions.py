"""An op that one side leaves out is named, and not the innocent one after it."""

import numpy as np
import pytest

import graphdbg
from graphdbg.analysis.compare.verdict import verdict_on
from graphdbg.text.verdict import verdict_page
from tests.backends.onnx.models import node, session

LAYERS = [
    ("first", "MatMul", "w1"),
    ("bias", "Add", "b"),
    ("residual", "Add", "x"),
    ("act", "Relu", ""),
    ("second", "MatMul", "w2"),
    ("squash", "Tanh", ""),
    ("last", "Softmax", ""),
]


def run_with(root, changes, suffix=""):
    """Each change gives a layer other ops, none or several."""
    random = np.random.default_rng(0)
    w1, w2, b, x = np.float32(random.normal(size=(4, 16, 16)) / 2)
    nodes, hidden = [], "x"
    for name, op, other in LAYERS:
        for k, each in enumerate(changes.get(name, [op])):
            given = f"{hidden} {other}".strip() if each == op else hidden
            hidden = f"{name}{k}{suffix}"
            nodes.append(node(each, given, hidden))
    target = session(nodes, ["x"], [hidden], w1=w1, w2=w2, b=b[0])
    graphdbg.record(target, root).run(None, {"x": x})
    return graphdbg.open_dump(root).latest


def blamed(a, b):
    first = verdict_on(a, b).as_json()["first"]
    return first["a"]["tensor"], first["b"]["tensor"]


@pytest.mark.parametrize("suffix", ["", "_renamed"])
@pytest.mark.parametrize("name", [name for name, *_ in LAYERS])
def test_an_op_that_is_swapped_for_an_identity(tmp_path, name, suffix):
    a, b = run_with(tmp_path / "a", {}), run_with(tmp_path / "b", {name: ["Identity"]}, suffix)
    expected = (f"{name}0:0", f"{name}0{suffix}:0")
    assert blamed(a, b) == expected and blamed(b, a) == expected[::-1]


def test_an_op_that_is_left_out(tmp_path):
    a, b = run_with(tmp_path / "a", {}), run_with(tmp_path / "b", {"act": []})
    for left, right, lacking in ((a, b, "B"), (b, a, "A")):
        text = verdict_page(verdict_on(left, right)).text()
        assert text.startswith("A and B part in act0") and f"{lacking} lacks that op" in text


def test_a_harmless_identity_before_a_wrong_op_is_not_blamed(tmp_path):
    a, b = run_with(tmp_path / "a", {}), run_with(tmp_path / "b", {"act": ["Identity", "Sigmoid"]})
    assert blamed(a, b) == ("act0:0", "act1:0")
