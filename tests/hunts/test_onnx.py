"""NaN hunts on ONNX Runtime. The node named origin is to blame."""

import numpy as np
from onnx import TensorProto, helper

from tests.backends.onnx.models import FLOAT, HALF, feed, graph, loop_body, node, session
from tests.hunts.judge import hunts_in, judge


def hunt_log_after_a_harmless_mask(guard):
    nodes = [
        node("Add", "x mask", "masked"),
        node("Softmax", "masked", "p"),
        node("Log", "x", "logs", "origin"),  # origin: negative
        node("Mul", "p logs", "y"),
    ]
    guard(session(nodes, mask=[0, -np.inf])).run(None, feed(-1, 2))


def hunt_fully_masked_row(guard):
    nodes = [node("Add", "x mask", "m"), node("Softmax", "m", "y", "origin")]  # origin: inf
    guard(session(nodes, mask=[[0, -np.inf], [-np.inf] * 2])).run(None, feed([1, 2], [3, 4]))


def hunt_normalizing_a_zero_vector(guard):
    nodes = [node("ReduceL2", "x", "norm"), node("Div", "x norm", "y", "origin")]  # origin: 0
    guard(session(nodes)).run(None, feed(0, 0))


def hunt_late_iteration_of_a_loop(guard):
    steps = [node("Sub", "v one", "w"), node("Sqrt", "w", "row", "origin")]  # origin: negative
    loop = node("Loop", "n  x", "last y", body=loop_body(steps, ["v"], ["w", "row"], one=1))
    guard(session([loop], n=np.int64(4))).run(None, feed(2.5))


def hunt_carried_value_overflows(guard):
    body = loop_body([node("Mul", "v v", "w", "origin")], ["v"], ["w"])  # origin: overflow
    guard(session([node("Loop", "n  x", "y", body=body)], n=np.int64(9))).run(None, feed(10))


def hunt_branch_inside_a_loop(guard):
    low = graph([node("Log", "w", "a", "origin")], [], ["a"])  # origin: negative
    high = graph([node("Neg", "w", "b")], [], ["b"])
    steps = [
        node("Sub", "v one", "w"),
        node("Less", "w one", "small"),
        node("If", "small", "row", then_branch=low, else_branch=high),
    ]
    loop = node("Loop", "n  x", "last y", body=loop_body(steps, ["v"], ["w", "row"]))
    guard(session([loop], n=np.int64(4), one=1)).run(None, feed(3.5))


def hunt_scan_divides_by_zero(guard):
    state, element, new = (helper.make_tensor_value_info(name, FLOAT, [1]) for name in "set")
    body = graph([node("Div", "s e", "t", "origin")], [state, element], [new])  # origin: zero
    scan = node("Scan", "one x", "y", body=body, num_scan_inputs=1)
    guard(session([scan], one=[1])).run(None, feed([2], [0], [4]))


def hunt_inside_a_local_function(guard):
    steps = [node("Neg", "a", "b"), node("Sqrt", "b", "c", "origin")]  # origin: negative
    root = helper.make_function("local", "Root", ["a"], ["c"], steps, [helper.make_opsetid("", 21)])
    guard(session([node("Root", "x", "y", domain="local")], functions=[root])).run(None, feed(1))


def hunt_through_a_ragged_sequence(guard):
    nodes = [
        node("Sqrt", "x", "root", "origin"),  # origin: negative
        node("SequenceConstruct", "other root", "both"),
        node("ConcatFromSequence", "both", "y", axis=0),
    ]
    guard(session(nodes, other=[1, 2, 3])).run(None, feed(-1))


def hunt_result_is_a_sequence(guard):
    nodes = [
        node("Sqrt", "x", "root", "origin"),  # origin: negative
        node("SequenceConstruct", "other root", "y"),
    ]
    result = helper.make_tensor_sequence_value_info("y", FLOAT, None)
    guard(session(nodes, ["x"], [result], other=[1, 2, 3])).run(None, feed(-1))


def hunt_nan_in_a_weight(guard):
    nodes = [node("MatMul", "x origin", "y")]  # origin: holds NaN
    guard(session(nodes, origin=[[1], [np.nan]])).run(None, feed([1, 2]))


def hunt_nan_in_a_feed(guard):
    target = session([node("Exp", "origin", "y")], ["origin"])  # origin: fed
    guard(target).run(None, {"origin": np.float32([np.nan])})


def hunt_half_overflows(guard):
    nodes = [node("Exp", "x", "y", "origin")]  # origin: overflow
    guard(session(nodes, [("x", HALF)], [("y", HALF)])).run(None, {"x": np.float16([12])})


def hunt_through_bfloat16(guard):
    nodes = [
        node("Log", "x", "logs", "origin"),  # origin: negative
        node("Cast", "logs", "small", to=TensorProto.BFLOAT16),
        node("Cast", "small", "y", to=FLOAT),
    ]
    guard(session(nodes)).run(None, feed(-1))


def hunt_healthy_where_discards_the_nan(guard):
    nodes = [node("Log", "x", "l"), node("Greater", "x z", "ok"), node("Where", "ok l z", "y")]
    guard(session(nodes, z=0)).run(None, feed(-1, 2))


def hunt_healthy_masked_logits_are_the_result(guard):
    guard(session([node("Add", "x mask", "y")], mask=[0, -np.inf])).run(None, feed(1, 2))


def hunt_healthy_untaken_branch(guard):
    bad, good = (graph([node(op, "x", op)], [], [op]) for op in ("Log", "Abs"))
    choice = node("If", "no", "y", then_branch=bad, else_branch=good)
    guard(session([choice], no=np.bool_(False))).run(None, feed(-1))


@hunts_in(globals())
def test_hunt(hunt, tmp_path):
    judge(hunt, tmp_path, by_line=False)
