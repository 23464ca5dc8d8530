from dataclasses import dataclass

import numpy as np
import onnx

from tests.backends.onnx.models import FLOAT, node, session
from tests.backends.ways import WEIGHTS, Job, Way


@dataclass
class Value:
    way: "Onnx"
    name: str

    def __add__(self, other):
        return self.way.op("Add", self, other)

    def __mul__(self, other):
        return self.way.op("Mul", self, other)


class Onnx(Way):
    trains = False

    def op(self, op_type, *inputs, **attributes):
        names = [each.name if isinstance(each, Value) else self._constant(each) for each in inputs]
        name = f"{op_type.lower()}_{len(self._nodes)}"
        self._nodes.append(node(op_type, " ".join(names), name, **attributes))
        return Value(self, name)

    def _constant(self, value):
        name = f"constant_{len(self._weights)}"
        self._weights[name] = value if isinstance(value, np.ndarray) else np.float32(value)
        return name

    def log(self, x):
        return self.op("Log", x)

    def sqrt(self, x):
        return self.op("Sqrt", x)

    def tanh(self, x):
        return self.op("Tanh", x)

    def sum(self, x):
        return self.op("ReduceSum", x, keepdims=0)

    def argmax(self, x):
        return self.op("ArgMax", x, keepdims=0)

    def to_integer(self, x):
        return self.op("Cast", x, to=onnx.TensorProto.INT32)

    def is_positive(self, x):
        return self.op("Cast", self.op("Greater", x, 0), to=FLOAT)

    def take(self, x, index):
        return self.op("Gather", x, index)

    def noise(self):
        return self.op("RandomUniform", shape=[2], seed=1.0)

    def inference(self, program, weights=WEIGHTS):
        self._nodes, self._weights = [], {"weights": np.float32(weights)}
        result = program(self, Value(self, "x"), Value(self, "weights"))
        target = session(
            self._nodes, ["x"], [onnx.ValueInfoProto(name=result.name)], **self._weights
        )
        return Job(target, lambda target, x: target.run(None, {"x": self.tensor(x)})[0])

    def unrepeatable(self):
        """An optimizer pass multiplies the kernel by the factor first."""

        def program(ops, x, weights):
            return ops.op("Conv", ops.op("Unsqueeze", x, np.int64([0, 1])), weights) * 1e30

        return self.inference(program, [[[1e30]]])
