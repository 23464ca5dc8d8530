"""Synthetic runs of any size."""

import numpy as np

from graphdbg.backends.tensorflow.ops import TRANSLATION
from graphdbg.model.graph import Frame, Graph, Kind, Node
from graphdbg.model.run import RunBuilder


def chain_run(length, value=None, bad_from=None):
    """A chain of ops. From place `bad_from` on, by default only at the end, each holds a NaN."""
    bad_from = length - 1 if bad_from is None else bad_from
    builder, nodes = RunBuilder(), []
    for k in range(length):
        name = f"layer_{k // 100}/op_{k % 100}"
        inputs = (f"{nodes[-1].name}:0",) if nodes else ()
        stack = (Frame("model.py", 1, "main"), Frame("model.py", 2 + k % 500, "layer"))
        op_type = "Log" if k == bad_from else "Neg"
        nodes.append(Node(name, op_type, inputs, kind=Kind.OP if k else Kind.FEED, stack=stack))
        own = np.float32([1, 2, 3, np.nan if k >= bad_from else -1])
        builder.add(name, 0, own if value is None else value)
    graph = Graph(nodes, {"model.py": ["x = -x"] * 502}, TRANSLATION)
    run = builder.build(graph, [f"{name}:0"], {})
    run.number = 1
    return run
