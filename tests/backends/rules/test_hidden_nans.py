import numpy as np
import pytest

from graphdbg.backends.rules.hidden_nans import GraphOp, Hidden, lookouts, may_hide_a_fault
from graphdbg.model.ops import OPS, Meaning

BOTH = Hidden.NAN | Hidden.INFINITY


def found(program, results):
    """Each line is `output op input...`. Names that begin with i hold integers, with b truth
    values, with l a list, with n one number, and with g are made by the backward pass."""
    ops = []
    for line in program.split(";"):
        output, name, *inputs = line.split()
        op = OPS.get(name, OPS["unknown"])
        operands = op.operands.replace("*", "").split() or ["?"]
        roles = tuple(operands[min(k, len(operands) - 1)] for k in range(len(inputs)))
        flags = {"is_backward": output[0] == "g", "is_always_finite": name == "literal"}
        ops.append(GraphOp(output, Meaning(op, roles), inputs, [output], **flags))
    elements = {"i": "integer", "b": "bool", "l": "handle"}
    return lookouts(
        ops, results.split(), lambda x: elements.get(x[0], "float"), lambda x: x[0] == "n"
    )


@pytest.mark.parametrize(
    ("program", "results", "expected"),
    [
        ("y log x; i argmax y", "i", [("i", "y", Hidden.NAN)]),
        ("y log x; i cast y", "i", [("i", "y", BOTH)]),
        ("y log x; b cast y", "b", [("b", "y", Hidden.NAN)]),
        ("y log x; i argmax y; z index w i", "z", [("i", "y", Hidden.NAN)]),
        ("y log x; c literal; b compare y c; z cast b", "z", [("b", "y", Hidden.NAN)]),
        ("y log x; i argmax y; z index y", "i z", [("i", "y", Hidden.NAN)]),
        ("l to_list x; y item l; i argmax y", "i", [("i", "y", Hidden.NAN)]),
        ("y log x; z choose y", "z", [("z", "y", Hidden.NAN)]),
        ("x cast ia; y cast ib; z div x y; i argmax z", "i", [("i", "z", Hidden.NAN)]),
        ("g mul x w; n sum g; n2 sqrt n; u div g n2", "u", [("u", "n", Hidden.INFINITY)]),
        (
            "g mul x w; n1 sum g; n2 sum g; n3 add n1 n2; n4 sqrt n3; u div g n4",
            "u",
            [("u", "n3", Hidden.INFINITY)],
        ),
    ],
)
def test_a_fault_that_no_result_would_show_has_a_lookout(program, results, expected):
    assert found(program, results) == expected


@pytest.mark.parametrize(
    ("program", "results"),
    [
        pytest.param("y log x; i argmax y; n sum y", "i n", id="the loss shows it"),
        pytest.param("y log x; i argmax y", "x", id="nothing uses the answer"),
        pytest.param("y log x; i argmax y; is summary i", "is", id="only a summary does"),
        pytest.param("y log x; b compare y y", "b", id="a test for NaN"),
        pytest.param("y cast ikey; c literal; z div y c; b compare z c", "b", id="dropout"),
        pytest.param("n sum x; y div x n", "y", id="a norm of no gradient"),
        pytest.param("g mul x w; n1 square g; n2 add n1 e; u div g n2", "u", id="Adam on a scalar"),
    ],
)
def test_the_usual_ops_of_a_training_step_need_none(program, results):
    assert found(program, results) == []


def test_a_norm_is_found_however_far_it_is_from_its_gradients():
    chain = "; ".join(f"h{k + 1} abs h{k}" for k in range(50))
    program = f"g mul x w; h0 abs g; {chain}; n sum h50; u div g n"
    assert found(program, "u") == [("u", "n", Hidden.INFINITY)]


@pytest.mark.parametrize(
    ("op", "result", "inputs", "expected"),
    [
        ("argmax", "integer", [[1, np.nan]], True),
        ("argmax", "integer", [[1, -np.inf]], False),
        ("cast", "integer", [[np.inf]], True),
        ("cast", "bool", [[np.inf]], False),
        ("cast", "float", [[np.nan]], False),
        ("div", "float", [[1, 2], np.inf], True),
        ("rsqrt", "float", [np.inf], True),
        ("div", "float", [[1, 2], [np.inf, 1]], False),
    ],
)
def test_an_eager_op_is_judged_by_its_values(op, result, inputs, expected):
    assert may_hide_a_fault(OPS[op], result, map(np.float32, inputs)) is expected
