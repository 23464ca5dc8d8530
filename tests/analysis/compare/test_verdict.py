"""Pairing and blame on small models, one kind of difference at a time."""

import copy
import itertools
import json
import os

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from jax import numpy as jnp
from onnxruntime import quantization

import graphdbg
from graphdbg.analysis.compare.verdict import verdict_on
from graphdbg.cli.main import main
from graphdbg.text.verdict import verdict_page
from tests.support import console_on, python, rows, script

X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)


@pytest.fixture
def run_of(tmp_path):
    numbers = itertools.count()

    def record(target, *arguments, **options):
        root = tmp_path / str(next(numbers))
        if isinstance(target, onnx.ModelProto):
            session = onnxruntime.InferenceSession(target.SerializeToString())
            graphdbg.record(session, root).run(None, {"x": arguments[0]})
        elif isinstance(target, torch.nn.Module):
            dtype = next(target.parameters(), torch.zeros(1)).dtype
            with torch.no_grad():
                graphdbg.record(target, root, **options)(torch.tensor(arguments[0]).to(dtype))
        else:
            graphdbg.record(jax.jit(target), root)(*arguments)
        run = graphdbg.open_dump(root).latest
        run.root = root
        return run

    return record


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.act, self.b = torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4)

    def forward(self, x):
        return self.b(self.act(self.a(x)))  # the model


def in_jax(net, activation=jax.nn.relu):
    """Its kernels are the transposes of PyTorch's weights."""
    params = {name: np.array(each.detach()).T for name, each in net.named_parameters()}
    return lambda x: (
        activation(x @ params["a.weight"] + params["a.bias"]) @ params["b.weight"]
        + params["b.bias"]
    )


def exported(net, x=X):
    return torch.onnx.export(net.eval(), (torch.tensor(x),), verbose=False).model_proto


@pytest.fixture(scope="module")
def export():
    return exported(Net())


def swapped(proto, old, new):
    proto = copy.deepcopy(proto)
    next(node for node in proto.graph.node if node.op_type == old).op_type = new
    return proto


def text(a, b, *tolerances):
    return rows(verdict_page(verdict_on(a, b, *tolerances)).text())


def test_the_verdict_comes_first_with_the_module_both_ops_and_both_lines(run_of, export):
    found = text(run_of(Net(), X), run_of(swapped(export, "Relu", "Sigmoid"), X))
    assert found[0] == "A and B part in act" and found[1].startswith("The error jumps to ")
    assert found[2].startswith("A relu act/relu:0") and found[3].endswith("# the model")
    assert found[4].startswith("B Sigmoid ") and found[5].endswith("# the model")
    assert [each.split()[0] for each in found[7:11]] == ["Module", "a", "act", "b"]
    assert found[9].endswith("< here") and "Paired 3 of 3" in found[12]


@pytest.mark.parametrize(
    ("activation", "op"), [(jax.nn.relu, None), (jnp.tanh, "relu"), (lambda x: x, "relu")]
)
def test_frameworks_with_no_name_in_common(run_of, activation, op):
    first = verdict_on(run_of(Net(), X), run_of(in_jax(Net(), activation), X)).as_json()["first"]
    assert (first and first["a"]["op_type"]) == op


@pytest.mark.parametrize(
    ("fault", "first_line"),
    [(None, "A and B agree"), ("padding", "A and B part in 0"), ("kernel", "The weights differ")],
)
def test_weights_with_a_batch_norm_folded_in_do_not_differ(run_of, fault, first_line):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(2, 4, 3, padding=1), torch.nn.BatchNorm2d(4), torch.nn.ReLU()]
    net, x = torch.nn.Sequential(*layers, torch.nn.Flatten()), X.reshape(1, 2, 8, 8)
    net[1].running_var.uniform_(0.5, 2), net[1].running_mean.normal_()
    export = torch.onnx.export(net.eval(), (torch.tensor(x),), input_names=["x"], verbose=False)
    nodes = (proto := export.model_proto).graph.node
    assert "BatchNormalization" not in [node.op_type for node in nodes]
    if fault == "padding":
        next(each for each in nodes[0].attribute if each.name == "pads").ints[:] = [0, 0, 2, 2]
    if fault == "kernel":
        net[0].weight.data = net[0].weight.data.flip(1)
    assert text(run_of(net, x), run_of(proto, x))[0].startswith(first_line)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_input_that_only_one_side_is_given_is_said_first(tmp_path, dtype):
    def function(x, mask=None):
        return (x if mask is None else x + mask).softmax(-1)

    x = torch.tensor(X)
    graphdbg.record(function, tmp_path / "a")(x, x.flip(0))
    graphdbg.record(function, tmp_path / "b")(x.to(dtype))
    a, b = (graphdbg.open_dump(tmp_path / name).latest for name in "ab")
    assert text(a, b)[0] == "Only A is given mask"
    assert verdict_on(b, a).as_json()["inputs_of_one_side"] == [{"side": "b", "name": "mask"}]


def test_channels_first_and_channels_last_are_paired(run_of):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 5, 3, bias=False), torch.nn.Tanh())
    x, kernel = (
        X.reshape(1, 2, 4, 16),
        np.array(net[0].weight.detach()).transpose(2, 3, 1, 0).copy(),
    )

    def last(x):
        layout = ("NHWC", "HWIO", "NHWC")
        return jnp.tanh(
            jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layout)
        )

    found = verdict_on(run_of(net, x), run_of(last, x.transpose(0, 2, 3, 1).copy())).as_json()
    assert found["verdict"] == "agree" and found["paired"]["tensors"] == 2


class Masked(torch.nn.Module):
    def __init__(self, constant):
        super().__init__()
        self.constant, self.gain = constant, torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        mask = torch.full((8, 16), self.constant, dtype=x.dtype).triu(1)
        return (x * self.gain + mask).softmax(-1)


@pytest.mark.parametrize(("constant", "agrees"), [(-1e4, True), (-np.inf, True), (-2.0, False)])
def test_masks_that_differ_only_in_their_large_constant_agree(run_of, constant, agrees):
    a, b = run_of(Masked(torch.finfo().min), X), run_of(Masked(constant).half(), X)
    assert (verdict_on(a, b).as_json()["verdict"] == "agree") == agrees


@pytest.mark.parametrize(
    ("last", "first_line"), [(jnp.tanh, "A and B agree"), (jnp.log, "A and B part")]
)
def test_an_overflow_counts_only_if_it_has_an_effect(run_of, last, first_line):
    def function(x):
        return last(jnp.abs(x * 100) ** 3 + 1)

    found = text(run_of(function, X), run_of(function, X.astype(np.float16)))
    assert found[0].startswith(first_line) and any("is finite" in each for each in found)


def test_inputs_that_differ_are_said_first(run_of, export):
    found = text(run_of(Net(), X), run_of(export, X * 1.5))
    assert found[0] == "The inputs differ: x by 50.0%"


def test_weights_that_differ_are_said_first(run_of, export):
    net = Net()
    net.b.weight.data *= -1
    found = text(run_of(net, X), run_of(export, X))
    assert (
        found[0].startswith("The weights differ: b.weight by") and found[1] == "A and B part in b"
    )


@pytest.mark.parametrize(("spread", "op"), [(1.0, None), (0.05, "QuantizeLinear")])
def test_static_quantization_agrees_unless_its_range_cuts_the_values(
    run_of, export, tmp_path, spread, op
):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": X * spread}])

        def get_next(self):
            return next(self.batches, None)

    proto = copy.deepcopy(export)
    del proto.graph.value_info[:]
    quantization.quantize_static(proto, tmp_path / "q.onnx", Calibration(), per_channel=True)
    found = verdict_on(run_of(export, X), run_of(onnx.load(tmp_path / "q.onnx"), X)).as_json()
    assert (found["first"] and found["first"]["b"]["op_type"]) == op


def test_agreement_needs_the_results(run_of, export, capsys):
    partial = run_of(Net(), X, op_type_filter="relu")
    for other in (run_of(export, X), run_of(Net(), X)):
        assert main(["diff", str(partial.root), str(other.root)]) == 2
        assert "of A was not kept" in capsys.readouterr().out


def test_a_result_of_another_shape_is_a_difference(run_of):
    found = text(run_of(Net(), X), run_of(lambda x: in_jax(Net())(x)[:, :2], X))
    assert found[0].startswith("A and B part") and "(8, 4) against (8, 2)" in found[-1]


def test_tolerances_hold_each_element_of_each_pair(run_of, export):
    a, b = run_of(Net(), X), run_of(Net().half(), X)
    assert text(a, b, 1e-6, 0)[0].startswith("The inputs differ")
    assert "agree on all" in text(a, b, 0.1, 0.1)[0]
    assert "agree on all" in text(a, run_of(export, X), 1e-4, 1e-5)[0]
    assert "first part at act/relu" in text(a, run_of(swapped(export, "Relu", "Abs"), X), 0.1)[0]


class Heads(torch.nn.Module):
    def __init__(self, wrong=None):
        super().__init__()
        torch.manual_seed(0)
        self.into, self.out, self.wrong = torch.nn.Linear(16, 16), torch.nn.Linear(16, 4), wrong

    def forward(self, x):
        x = self.into(x)
        x = x.view(2, 8, 8) if self.wrong == "split" else x.view(8, 2, 8).transpose(0, 1)  # split
        x = x.softmax(-2)
        x = (x if self.wrong == "join" else x.transpose(0, 1)).reshape(8, 16)  # join
        return self.out(x)


@pytest.mark.parametrize("wrong", ["split", "join"])
def test_a_wrong_view_is_named_and_not_the_op_that_takes_it(run_of, wrong):
    found = text(run_of(Heads(), X), run_of(Heads(wrong).bfloat16(), X))
    assert found[3].endswith(f"# {wrong}") and found[5].endswith(f"# {wrong}"), found


def test_a_training_step_in_bfloat16_agrees(tmp_path):
    for name, dtype in (("a", torch.float32), ("b", torch.bfloat16)):
        net = Net().to(dtype)

        def step(x, net=net):
            (loss := net(x).square().mean()).backward()
            torch.optim.SGD(net.parameters(), 0.1).step()
            return loss

        graphdbg.record(step, tmp_path / name)(torch.tensor(X).to(dtype))
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0


def test_json_and_the_links_at_the_prompt(run_of, export, capsys):
    a, b = run_of(Net(), X), run_of(swapped(export, "Relu", "Sigmoid"), X)
    assert main(["diff", str(a.root), str(b.root), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["first"]["module"], found["first"]["b"]["op_type"]) == ("act", "Sigmoid")
    assert [each["module"] for each in found["modules"]] == ["a", "act", "b"]
    console = console_on(b, dump=graphdbg.open_dump(b.root))
    links = {span.link for line in console.execute(f"diff {a.root}") for span in line} - {None}
    assert len(links) > 3 and not any(console.follow(each).failed for each in links)


KERAS = """
import sys
import graphdbg, keras, numpy as np

# The weights are set below, and on JAX each random draw would be compiled first.
keras.initializers.GlorotUniform.__call__ = keras.initializers.Zeros.__call__

def record(root, epsilon=1e-3, activation="gelu"):
    x = keras.Input((8, 8, 3))
    h = keras.layers.BatchNormalization()(keras.layers.Conv2D(16, 3, activation="relu")(x))
    h = keras.layers.Reshape((36, 16))(h)
    for k in (1, 2):
        h = h + keras.layers.MultiHeadAttention(2, 8, name=f"attention_{k}")(h, h)
        own = epsilon if k == 1 else 1e-3
        h = keras.layers.LayerNormalization(epsilon=own, name=f"norm_{k}")(h)
        h = keras.layers.Dense(16, activation if k == 2 else "gelu", name=f"wide_{k}")(h)
    model = keras.Model(x, keras.layers.Dense(4, "softmax")(keras.layers.GlobalMaxPool1D()(h)))
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(-0.4 * (w.ndim > 1), 0.4, w.shape) for w in model.weights])
    images = random.random((2, 8, 8, 3), "f")
    graphdbg.record(model, f"{sys.argv[1]}/{root}").predict_on_batch(images)

record("healthy"), record("norm_1", epsilon=0.1), record("wide_2", activation="silu")
"""


def test_one_keras_model_on_its_three_back_ends(tmp_path):
    for backend in ("tensorflow", "jax", "torch"):
        environment = {**os.environ, "KERAS_BACKEND": backend}
        done = python(script(tmp_path, KERAS), tmp_path / backend, env=environment, preload="keras")
        assert done.returncode == 0, done.stderr
    for a, b in (("tensorflow", "jax"), ("jax", "torch"), ("torch", "tensorflow")):
        healthy = graphdbg.open_dump(tmp_path / a / "healthy").latest
        for case in ("healthy", "norm_1", "wide_2"):
            found = verdict_on(healthy, graphdbg.open_dump(tmp_path / b / case).latest).as_json()
            place = found["first"]["module"] if found["first"] else found["verdict"]
            assert ("agree" if case == "healthy" else case) in place, (a, b, case, found["first"])
