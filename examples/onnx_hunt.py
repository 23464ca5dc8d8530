"""A cosine similarity that turns NaN when a sentence is all padding.

python examples/onnx_hunt.py, then `run -f has_inf_or_nan`, `why` and `pt count`.
"""

import numpy as np
import onnx.parser
import onnxruntime

import graphdbg

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
similarity (float[N, 6, 4] tokens, float[N, 6, 1] mask, float[4] query) => (float[N] score)
<int64[1] axis = {1}>
{
    kept = Mul(tokens, mask)
    total = ReduceSum<keepdims = 0>(kept, axis)
    count = ReduceSum<keepdims = 0>(mask, axis)
    mean = Div(total, count)
    length = ReduceL2(mean, axis)
    direction = Div(mean, length)
    score = MatMul(direction, query)
}
"""


def main():
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
    session = graphdbg.wrap(session)
    random = np.random.default_rng(0)
    for lengths in ([6, 3], [2, 5], [4, 0], [1, 6]):
        feeds = {
            "tokens": random.standard_normal((2, 6, 4), np.float32),
            "mask": np.float32(np.arange(6) < np.array(lengths)[:, None])[..., None],
            "query": np.full(4, 0.5, np.float32),
        }
        print(*session.run(["score"], feeds))


if __name__ == "__main__":
    main()
