import traceback

from onnx import helper

from tests.backends.kits import Kit
from tests.backends.onnx.models import feed, node, session


def traced(proto):
    """Notes the caller's line as PyTorch's exporter does."""
    trace = "".join(traceback.format_stack(limit=2)[:1])
    helper.set_metadata_props(proto, {"pkg.torch.onnx.stack_trace": trace})
    return proto


def kit() -> Kit:
    nodes = [
        traced(node("Mul", "x weights", "product")),  # the product
        traced(node("Log", "product", "logs", "log")),  # the log
        node("ReduceSum", "logs", "y", keepdims=0),
    ]
    return Kit(session(nodes, weights=[2, 3]), lambda target, x: target.run(None, feed(*x))[0])
