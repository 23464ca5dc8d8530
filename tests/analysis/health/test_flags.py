"""One small model on each framework, healthy and with each kind of fault."""

import numpy as np
import pytest

import graphdbg
from graphdbg.analysis.health.flags import FlagCode
from graphdbg.analysis.health.tree import Health
from tests.support import console_on, started

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 8)).astype(np.float32)  # square, so that shapes tell nothing apart
LAYERS = ("first", "second", "third", "head")
KERNELS = {name: RANDOM.normal(size=(8, 8)).astype(np.float32) / 3 for name in LAYERS}


def forward(fault, scope, dense, activations, stop_gradient, x):
    for name in LAYERS:
        with scope(name):
            x = dense(name, x)
            if name == "second" and fault in ("dead", "saturated"):
                x = x - 100
            if name == "second" and fault == "vanishing gradient":
                x = x * 1e-7 + 0.5
            if name == "second" and fault == "exploding gradient":
                x = (x - stop_gradient(x)) * 1e6 + stop_gradient(x)
            if name != "head":
                x = activations[name == "second" and fault != "dead"](x)
            if name == "first" and fault == "missing gradient":
                x = stop_gradient(x)
    return x


def on_torch(fault, root):
    import torch

    class Layer(torch.nn.Module):
        def __init__(self, name):
            super().__init__()
            self.kernel = torch.nn.Parameter(torch.tensor(KERNELS[name]))

        def forward(self, x, name):
            x = x @ self.kernel
            if name == "second":
                x = x - 100 * (fault in ("dead", "saturated"))
                x = x * 1e-7 + 0.5 if fault == "vanishing gradient" else x
                x = (x - x.detach()) * 1e6 + x.detach() if fault == "exploding gradient" else x
            if name != "head":
                x = x.tanh() if name == "second" and fault != "dead" else x.relu()
            return x.detach() if name == "first" and fault == "missing gradient" else x

    model = torch.nn.ModuleDict({name: Layer(name) for name in LAYERS})
    trained = [x.kernel for name, x in model.items() if (name, fault) != ("third", "not updated")]
    optimizer = torch.optim.Adam(trained)

    def step(x):
        for name, layer in model.items():
            x = layer(x, name)
        (x - 1).square().mean().backward()
        optimizer.step()

    graphdbg.record(step, root)(torch.tensor(X))


def on_jax(fault, root):
    import jax
    import optax

    optimizer = optax.adamw(1e-3, mask=dict.fromkeys(LAYERS, False))

    def step(params, state, x):
        def loss_of(params):
            ops = (jax.nn.relu, jax.numpy.tanh), jax.lax.stop_gradient
            made = forward(fault, jax.named_scope, lambda name, x: x @ params[name], *ops, x)
            return ((made - 1) ** 2).mean()

        changes, state = optimizer.update(jax.grad(loss_of)(params), state, params)
        changes["third"] *= fault != "not updated"
        return optax.apply_updates(params, changes), state

    graphdbg.record(jax.jit(step), root)(KERNELS, optimizer.init(KERNELS), X)


def on_a_session(fault, root):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default():
        x, kernels = tf.placeholder(tf.float32, X.shape), {}

        def dense(name, x):
            kernels[name] = tf.Variable(KERNELS[name], name="kernel")
            return x @ kernels[name]

        made = forward(fault, tf.name_scope, dense, (tf.nn.relu, tf.tanh), tf.stop_gradient, x)
        gradients = tf.gradients(tf.reduce_mean((made - 1) ** 2), list(kernels.values()))
        pairs = [(y, x) for x, y in zip(kernels.values(), gradients, strict=True) if y is not None]
        left_out = [pairs.pop(-2)[0]] if fault == "not updated" else []
        update = tf.train.AdamOptimizer().apply_gradients(pairs)
        graphdbg.record(started(tf), root).run([update, *left_out], {x: X})


def flags_of(root):
    return [
        (x.code.value, x.scope) for x in Health(graphdbg.open_dump(root).latest).modules[""].flags
    ]


PLACES = {
    "dead": "second",
    "saturated": "second",
    "vanishing gradient": "first",
    "exploding gradient": "first",
    "missing gradient": "first",
    "not updated": "third",
}


@pytest.mark.parametrize("train", [on_torch, on_jax, on_a_session])
@pytest.mark.parametrize("fault", [None, *PLACES])
def test_each_fault_is_flagged_in_its_layer_and_a_healthy_model_has_none(train, fault, tmp_path):
    train(fault, tmp_path)
    found = flags_of(tmp_path)
    # TensorFlow does not say whether a variable with no gradient was meant to have one.
    if fault is None or (train, fault) == (on_a_session, "missing gradient"):
        assert found == []
        page = console_on(graphdbg.open_dump(tmp_path).latest).execute("health").text()
        assert ("No gradient reaches first/kernel." in page) == bool(fault)
    else:
        assert next(scope for word, scope in found if word == fault).startswith(PLACES[fault])
        assert [word for word, _ in found].count("dead") == (fault == "dead")


@pytest.mark.parametrize("train", [on_torch, on_jax, on_a_session])
def test_the_figures_are_the_real_ones(train, tmp_path):
    train(None, tmp_path)
    run = graphdbg.open_dump(tmp_path).latest
    modules = Health(run).modules
    first, head = modules["first"], modules["head"]
    hidden = np.maximum(X @ KERNELS["first"], 0)
    last = np.maximum(np.tanh(hidden @ KERNELS["second"]) @ KERNELS["third"], 0)
    gradient = last.T @ (2 * (last @ KERNELS["head"] - 1) / 64)
    assert tuple(first.activation) == pytest.approx(
        [np.sqrt((hidden**2).mean()), (hidden == 0).mean(), hidden.max()]
    )
    assert first.weight_norm == pytest.approx(np.linalg.norm(KERNELS["first"]))
    assert head.gradient_norm == pytest.approx(np.linalg.norm(gradient), 1e-5)
    name = "head.grad" if train is on_jax else "head.kernel.grad"  # of params/head, head/kernel
    assert np.allclose(run.tensor(name), gradient, atol=1e-6)
    moved = 1e-3 * np.sqrt(np.count_nonzero(gradient))  # Adam's first step
    assert head.relative_update == pytest.approx(moved / head.weight_norm, 1e-2)


def test_a_dead_layer_in_an_onnx_model_with_no_scopes(tmp_path):
    import onnx
    import onnxruntime

    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
    g(float[8, 8] x) => (float[8, 8] y) <float shift = {-100}>
    { a = MatMul(x, first)  b = Add(a, shift)  hidden = Relu(b)  y = MatMul(hidden, head) }""")
    weights = (onnx.numpy_helper.from_array(KERNELS[name], name) for name in ("first", "head"))
    model.graph.initializer.extend(weights)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    graphdbg.record(session, tmp_path).run(None, {"x": X})
    assert flags_of(tmp_path) == [("dead", "hidden")]


def test_a_healthy_keras_lstm_with_an_embedding_has_no_flags(tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(20, 8), keras.layers.LSTM(8, name="lstm")]
    model = keras.Sequential([*layers, keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.build((None, 5))
    graphdbg.record(model, tmp_path).train_on_batch(RANDOM.integers(20, size=(8, 5)), X[:, :1])
    run = graphdbg.open_dump(tmp_path).latest
    assert flags_of(tmp_path) == []
    assert run.tensor(f"{layers[1].cell.kernel.path}.grad").shape == (8, 32)
    assert Health(run).modules[f"{model.name}/lstm"].gradient_norm > 0


@pytest.mark.parametrize("updates", [True, False])
def test_the_statistics_of_a_batch_norm_in_eval_mode_are_no_weights(updates, tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        model(x).square().mean().backward()
        return updates and optimizer.step()

    graphdbg.record(step, tmp_path)(torch.tensor(X))
    run = graphdbg.open_dump(tmp_path).latest
    assert flags_of(tmp_path) == []
    assert [each.name for each in Health(run).modules["1"].weights] == ["1.weight", "1.bias"]
    for name, weight in model.named_parameters():
        assert np.array_equal(run.tensor(f"{name}.grad"), weight.grad)


def test_the_statistics_of_a_frozen_keras_batch_norm_have_no_gradient(tmp_path):
    import keras

    given = keras.Input((8,))
    hidden = keras.layers.BatchNormalization()(keras.layers.Dense(8)(given), training=False)
    model = keras.Model(given, keras.layers.Dense(1)(hidden))
    model.compile("sgd", "mse")
    graphdbg.record(model, tmp_path).train_on_batch(X, X[:, :1])
    gradients = graphdbg.open_dump(tmp_path).latest.gradients
    assert set(gradients) == {each.path for each in model.trainable_weights}


def test_the_gates_of_a_cell_are_told_apart(tmp_path):
    import torch

    class Cell(torch.nn.Linear):
        def forward(self, x):
            return (x + 50).sigmoid() * (x + 60).sigmoid() + super().forward(x)

    model = torch.nn.Sequential(Cell(8, 8), torch.nn.Linear(8, 1))
    graphdbg.record(model, tmp_path)(torch.tensor(X))
    flags = Health(graphdbg.open_dump(tmp_path).latest).modules["0"].flags
    named = [each.text.split()[-5] for each in flags if each.code is FlagCode.SATURATED]
    assert named == ["sigmoid", "sigmoid_1"]


def test_kernels_that_a_flax_cell_joins_have_their_own_gradients(tmp_path):
    import jax
    from flax import linen

    model, rows = linen.RNN(linen.OptimizedLSTMCell(4)), X.reshape(4, 2, 8)
    shapes = jax.eval_shape(model.init, jax.random.key(0), rows)["params"]
    params = jax.tree.map(lambda each: np.resize(KERNELS["first"], each.shape), shapes)
    slope = jax.grad(lambda each, rows: (model.apply({"params": each}, rows) ** 2).mean())

    def step(params, rows):
        return jax.tree.map(lambda x, y: x - 0.1 * y, params, slope(params, rows))

    graphdbg.record(jax.jit(step), tmp_path)(params, rows)
    run, true = graphdbg.open_dump(tmp_path).latest, jax.jit(slope)(params, rows)
    assert np.allclose(run.tensor("hf.kernel.grad"), true["cell"]["hf"]["kernel"], atol=1e-7)
    total = np.sqrt(sum((each**2).sum() for each in jax.tree.leaves(true)))
    assert Health(run).modules[""].gradient_norm == pytest.approx(total, 1e-4)


def test_an_eager_step_with_adam_and_a_batch_that_is_no_argument(tmp_path):
    import keras
    import tensorflow as tf

    layers = [keras.layers.Embedding(20, 8), keras.layers.BatchNormalization(name="norm")]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(8, name="head")])
    optimizer, true = keras.optimizers.Adam(), {}
    optimizer.build(model.trainable_weights)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sin(model(np.arange(12).reshape(4, 3), training=True)))
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply(gradients, model.trainable_weights)
        true.update(zip((x.path for x in model.trainable_weights[1:]), gradients[1:], strict=True))

    graphdbg.record(step, tmp_path)()
    run = graphdbg.open_dump(tmp_path).latest
    assert flags_of(tmp_path) == [] and set(run.gradients) >= set(true)
    assert all(np.allclose(run.tensor(f"{x}.grad"), y, atol=1e-6) for x, y in true.items())
    assert not any(scope.startswith("adam") for scope in Health(run).modules)


def test_a_bias_with_no_effect_counts_with_a_kernel_that_einsum_has_put_in_a_scope(tmp_path):
    import jax

    def loss_of(params, x):
        with jax.named_scope("key"):
            keys = jax.numpy.einsum("ab,bc->ac", x, params["key"]["kernel"]) + params["key"]["bias"]
        with jax.named_scope("head"):
            return (jax.nn.softmax(keys, 0) @ params["head"]["kernel"]).var()

    def step(key, head, x):
        params = {"key": key, "head": head}
        return jax.tree.map(lambda a, b: a - b, params, jax.grad(loss_of)(params, x))

    key = {"kernel": KERNELS["first"], "bias": np.ones(8, np.float32)}
    graphdbg.record(jax.jit(step), tmp_path)(key, {"kernel": KERNELS["head"]}, X)
    assert len(Health(graphdbg.open_dump(tmp_path).latest).modules["key"].weights) == 2
    assert flags_of(tmp_path) == []


@pytest.mark.parametrize("has_a_dead_layer", [False, True])
def test_a_new_lora_adapter_is_not_dead_but_a_frozen_zero_layer_beside_it_is(
    has_a_dead_layer, tmp_path
):
    import peft
    import torch
    from torch import nn

    torch.manual_seed(0)
    convolving = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten()]
    base = nn.Sequential(*convolving, nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 16))
    if has_a_dead_layer:
        nn.init.zeros_(base[5].weight), nn.init.zeros_(base[5].bias)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "3"]))
    base[5].requires_grad_(not has_a_dead_layer)
    optimizer = torch.optim.Adam(each for each in model.parameters() if each.requires_grad)

    def step(x):
        (model(x) - 1).square().mean().backward()
        optimizer.step()

    graphdbg.record(step, tmp_path)(torch.randn(8, 3, 4, 4))
    flags = Health(graphdbg.open_dump(tmp_path).latest).modules[""].flags
    assert bool(flags) == has_a_dead_layer
    assert any(x.code is FlagCode.DEAD and x.scope.endswith("5") for x in flags) == has_a_dead_layer


@pytest.mark.parametrize("mistake", ["another model", "zero_grad", "no step", None])
def test_a_step_that_changes_no_weight_is_never_passed_in_silence(mistake, tmp_path):
    import torch

    model, other = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    optimizer = torch.optim.AdamW((other if mistake == "another model" else model).parameters())

    def step(x):
        model(x).square().mean().backward()
        if mistake == "zero_grad":
            optimizer.zero_grad()
        if mistake != "no step":
            optimizer.step()

    graphdbg.record(step, tmp_path)(torch.tensor(X))
    page = console_on(graphdbg.open_dump(tmp_path).latest).execute("health").text()
    assert ("stepped with no gradients" in page) == (mistake in ("another model", "zero_grad"))
    assert ("No weight is updated" in page) == (mistake == "no step")


def test_the_accumulators_of_a_keras_optimizer_are_no_weights(tmp_path):
    import keras

    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(gradient_accumulation_steps=2), "mse")
    recorded = graphdbg.record(model, tmp_path)
    for updates in (False, True):
        recorded.train_on_batch(X, X[:, :1])
        health = Health(graphdbg.open_dump(tmp_path).latest)
        weights = health.modules[""].weights
        assert {each.name for each in weights} == {each.path for each in model.weights}
        assert all(each.gradient for each in weights) and not health.modules[""].flags
        assert health.lacks_an_update != updates


def test_a_step_that_optax_only_accumulates_has_no_flag(tmp_path):
    import jax
    import optax

    optimizer = optax.MultiSteps(optax.adam(1e-3), 2)

    def step(params, state, x):
        slopes = jax.grad(lambda each: (x @ each["first"] @ each["head"]).var())(params)
        changes, state = optimizer.update(slopes, state, params)
        return optax.apply_updates(params, changes), state

    params = {name: KERNELS[name] for name in ("first", "head")}
    carried, recorded = (params, optimizer.init(params)), graphdbg.record(jax.jit(step), tmp_path)
    for updates in (False, True):
        carried = recorded(*carried, X)
        health = Health(graphdbg.open_dump(tmp_path).latest)
        assert not health.modules[""].flags and health.lacks_an_update != updates


def torch_flags(model, root, loss_of=lambda y: (y - 1).square().mean()):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        (loss := loss_of(model(x))).backward()
        optimizer.step()
        return loss.detach()

    graphdbg.record(step, root)(torch.tensor(X))
    return flags_of(root)


@pytest.mark.parametrize("zeroed", ["up", "down", "head", "norm"])
def test_a_layer_that_starts_at_zero_and_learns_is_not_dead(zeroed, tmp_path):
    import torch
    from torch import nn

    class Gated(nn.ModuleDict):
        def forward(self, x):
            return self.head(x + self.norm(self.down(self.up(x) * self.gate(x).sigmoid())))

    torch.manual_seed(0)
    layers = {name: nn.Linear(8, 8, bias=False) for name in ("up", "gate", "down", "head")}
    model = Gated(layers | {"norm": nn.LayerNorm(8)})
    nn.init.zeros_(model[zeroed].weight)
    assert [x for x in torch_flags(model, tmp_path) if x[0] != "exploding gradient"] == []


@pytest.mark.parametrize(
    ("loss_of", "word"),
    [
        (lambda y: ((y * 0) / (y * 0)).mean(), "non-finite gradient"),
        (lambda y: (y * 1e3).exp().mean(), "exploding gradient"),
    ],
)
def test_a_nan_is_flagged_first_and_only_an_overflow_explodes(loss_of, word, tmp_path):
    import torch

    torch.manual_seed(0)
    found = torch_flags(torch.nn.Sequential(torch.nn.Linear(8, 8)), tmp_path, loss_of)
    assert [each for each, _ in found] == ["NaN or infinity", word]


@pytest.mark.parametrize("command", ["run", 'run -f "`loss` > 0"'])
def test_a_gradient_is_measured_without_the_loss_scale(command, tmp_path):
    import torch

    from graphdbg.analysis.health.measures import weights_of

    model, scaler = torch.nn.Linear(4, 1, bias=False), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    with graphdbg.wrap(commands=[command], dump_root=tmp_path):
        scaler.scale(model(torch.ones(4)).sum() + 9).backward()
        scaler.step(optimizer)
        scaler.update()
    run = graphdbg.open_dump(tmp_path).latest
    (weight,) = weights_of(run, set(run.graph.nodes) - set(run.graph.backward))
    assert weight.gradient == pytest.approx(2)
