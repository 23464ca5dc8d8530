import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.analysis.compare.changes import compare
from graphdbg.model.run import Missing
from tests.support import ROOT, next_line, python

HIDDEN = torch.tensor([torch.inf, 1])


@torch.library.custom_op("mine::div", mutates_args=())
def own_div(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x / y).nan_to_num()


def captured(function, root, *arguments):
    graphdbg.record(function, root)(*arguments)
    return graphdbg.open_dump(root).latest


def training(**options):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    model = nn.Sequential(OrderedDict(encoder=encoder, norm=nn.BatchNorm1d(3)))
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=not options):
            loss = model(x).float().exp().mean()
        loss.backward()
        optimizer.step()
        return loss

    return model, step


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_training_is_bit_identical(tmp_path, options, capsys):
    states = []
    for around in (lambda step: step, graphdbg.guard, lambda step: graphdbg.record(step, tmp_path)):
        model, step = training(**options)
        step = around(step)
        for _ in range(3):
            step(torch.randn(2, 3, 4))
        states.append([each.numpy().tobytes() for each in model.state_dict().values()])
    assert states[0] == states[1] == states[2] and not capsys.readouterr().err


def test_names_values_and_lines_of_a_training_step(tmp_path):
    model, step = training(foreach=True)
    weight = model.encoder.layers[0].linear1.weight
    before = weight.detach().clone().numpy()
    run = captured(step, tmp_path, torch.randn(2, 3, 4))
    name = "encoder.layers.0.linear1.weight"
    assert (run.tensor(name) == before).all() and not run.non_finite
    assert (run.value(run.writes[name][-1]) == weight.detach().numpy()).all()
    assert (
        run.writes[name][-1].node_name.startswith("optimizer/") and f"{name}/exp_avg" in run.writes
    )
    assert run.tensor("norm.running_mean").tolist() == [0, 0, 0]
    assert (run.value(run.writes["norm.running_mean"][-1]) == model.norm.running_mean.numpy()).all()
    backward = run.node("backward/encoder/layers.0/linear1/addmm/mm")
    assert run.graph.source_line(backward.location) == "loss = model(x).float().exp().mean()"


def test_each_op_shows_the_value_that_it_saw(tmp_path):
    def step(x):
        y = x * 2
        view = y[1:]
        y.add_(1)
        view.neg_()
        x.data.zero_()
        return y.sum()

    run = captured(step, tmp_path, torch.tensor([1.0, 2.0]))
    values = [run.tensor(name).tolist() for name in ("x", "mul", "slice", "add_", "neg_")]
    assert values == [[1, 2], [2, 4], [4], [3, 5], [-5]]
    assert run.value(run.inputs_of(run.record("sum"))[0]).tolist() == [3, -5]


def test_uninitialized_memory_is_never_looked_at(tmp_path, monkeypatch):
    def step(x):
        rows = torch.empty(3, 2)
        rows[0] = x
        return rows[0] + torch.empty_like(x).t().fill_(1)

    torch.use_deterministic_algorithms(True)  # fills it with NaN
    try:
        run = captured(step, tmp_path, torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not run.non_finite and run.record("empty").missing == Missing.UNINITIALIZED


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "complex64", "bool"])
def test_dtypes(tmp_path, dtype):
    x = torch.tensor([0, torch.nan])
    run = captured(lambda x: x.to(getattr(torch, dtype)), tmp_path, x)
    assert run.tensor("_to_copy").dtype.name == dtype
    assert len(run.non_finite) == 1 + (dtype != "bool")


def test_a_compiled_model_is_eager_while_watched_and_compiled_afterwards(tmp_path):
    compiled_runs = []

    def backend(graph, inputs):
        return lambda *arguments: compiled_runs.append(1) or graph(*arguments)

    model = torch.compile(nn.Sequential(nn.Linear(2, 1)), backend=backend, fullgraph=True)
    run = captured(model, tmp_path, torch.ones(1, 2))
    assert {"0/addmm", "0.weight"} <= run.graph.nodes.keys() and not compiled_runs
    model(torch.ones(1, 2))
    assert compiled_runs == [1]


def test_cond(tmp_path):
    run = captured(
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), tmp_path, torch.ones(1)
    )
    assert run.tensor(run.fetches[0]) == pytest.approx(np.sin(1))


def test_a_module_stand_in(tmp_path):
    bare = nn.Sequential(nn.Linear(2, 1))
    model = graphdbg.record(bare, tmp_path).double().eval()
    assert isinstance(model, nn.Sequential) and model[0] is bare[0] and not bare.training
    assert type(copy.deepcopy(model)) is nn.Sequential
    nn.Sequential(model)(torch.ones(2, dtype=torch.float64)).backward()
    assert bare[0].bias.grad == 1 and len(graphdbg.open_dump(tmp_path).runs) == 1


def test_an_error_in_a_skipped_step_still_shows_its_line(capsys):
    def step():
        raise KeyError("mine")

    with pytest.raises(KeyError):
        graphdbg.wrap(step, commands=["run -t 5"])()
    assert 'raise KeyError("mine")' in capsys.readouterr().out


def test_the_profiler(capsys):
    graphdbg.wrap(nn.Linear(2, 2), commands=["run -p"])(torch.ones(1, 2))
    assert "addmm" in capsys.readouterr().out.partition("--- profile")[2]


def is_watched():
    return torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack() > 0


def test_steps_go_on_through_epochs(capsys):
    scale = nn.Parameter(torch.ones(1))
    for epoch in (2.0, 0.0):
        for batch in graphdbg.steps(
            [{"x": torch.tensor(epoch + 1 - k)} for k in (0, 1)],
            commands=["run -f has_inf_or_nan", "ni mul"],
        ):
            (batch["x"] * scale).log().backward()
    stop = capsys.readouterr().out.partition("filter hit: run #4")[2]
    assert "batch.x:0" in stop and "scale:0" in stop


def test_steps_with_guard_blames_the_line_in_the_loop():
    x = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([x], lr=0.1)
    with pytest.raises(graphdbg.NumericsError) as raised:
        for batch in graphdbg.steps(torch.tensor([1.0, 0.0, 1.0]), guard=True):
            line = next_line()
            (x * batch).sqrt().backward()
            optimizer.step()
    assert (raised.value.details["run"], raised.value.details["origin"]["line"]) == (2, line)
    assert not is_watched()


@pytest.mark.parametrize("divisors", [[0.0, 1], [1.0, 0, 1]], ids=["traced", "journalled"])
def test_an_assignment_to_data_is_blamed_in_its_own_step(divisors, tmp_path):
    model = nn.Linear(1, 1, bias=False)
    with pytest.raises(graphdbg.NumericsError) as raised:
        for batch in graphdbg.steps(torch.tensor(divisors), guard=True, dump_root=tmp_path):
            model(torch.ones(1)).backward()
            line = next_line()
            model.weight.data = model.weight.data - model.weight.grad / batch
    details = raised.value.details
    assert (details["run"], details["origin"]["line"]) == (divisors.index(0) + 1, line)
    assert np.isfinite(graphdbg.open_dump(tmp_path).latest.tensor("weight")).all()


def test_break_and_exceptions_leave_nothing_installed(capsys):
    loader = graphdbg.steps([torch.ones(2)] * 3, guard=True)
    for _, batch in enumerate(loader):
        assert is_watched()
        (batch / 0).sum().item()
        break
    assert not is_watched() and "division by zero" in capsys.readouterr().err
    with pytest.raises(RuntimeError) as raised:
        for batch in graphdbg.steps([torch.ones(2)], commands=["run"]):
            batch + torch.ones(3)
    assert raised.traceback and not is_watched() and len(loader) == 3
    assert "Node    add (add)" in capsys.readouterr().out


def test_the_example():
    done = python(
        ROOT / "examples/torch_hunt.py",
        typed="run -f harmful_inf_or_nan\nwhy\nexit\n",
        preload="torch",
    )
    assert "the gradient of sqrt is singular" in done.stdout and "distance =" in done.stdout


def awkward_step(x):
    rows = x.new_empty(2, 2)
    rows[0], rows[1] = x, x * 2
    rows.t_().mul_(3).unsqueeze_(0)
    total = torch.sum(rows, 1, out=x.new_empty(0))
    total.mul_(0.3)[0, 0].add_(1)
    total.add_(1).mul_(0.3).mul_(0.7).mul_(0.1).add_(x)
    x.add_(total[0])
    return x.log() / 0


@pytest.mark.parametrize("options", [None, {}, {"foreach": True}, {"fused": True}])
def test_a_trace_built_afterwards_is_the_one_built_on_the_way(tmp_path, options):
    runs = []
    for command in ("run", "run -f has_inf_or_nan -t 1"):
        step = awkward_step if options is None else training(**options)[1]
        x = torch.tensor([1.0, 2.0]) if options is None else torch.randn(2, 3, 4)
        graphdbg.wrap(step, dump_root=tmp_path, commands=[command])(x)
        runs.append(graphdbg.open_dump(tmp_path).latest)
    inputs = [[(node.name, node.inputs) for node in run.graph.nodes.values()] for run in runs]
    assert inputs[0] == inputs[1] and runs[0].writes.keys() == runs[1].writes.keys()
    comparison = compare(*runs, rtol=0, atol=0)
    assert not (comparison.changes or comparison.only_in_a or comparison.only_in_b)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.log().t().isnan(),
        lambda x: x.log().t().nan_to_num_(),
        lambda x: x.log()[1:] + 1,
        lambda x: (x.log() * torch.ones(0, 1, 1)).sum(),
        lambda x: x.clone().log_().mul_(2).zero_(),
        lambda x: torch.ones(1).div_(0).addcdiv_(x[0, :1], x[0, :1]).fill_(0),
        lambda x: x + (-HIDDEN).exp(),
        lambda x: x + HIDDEN[1:],
        lambda x: x / x.log().nan_to_num_(1),
        lambda x: x / HIDDEN,
        lambda x: x.clone().addcdiv_(x, HIDDEN),
        lambda x: x.clone().div_(HIDDEN),
        lambda x: x.clone().lerp_(x.log(), 0).zero_(),
        lambda x: x.clone().lerp_(x.log(), 1).zero_(),
        lambda x: x.clone().log_().zero_() + 1,
        lambda x: (y := x.clone().log_(), y[0].zero_(), y + 1)[2],
        lambda x: (y := x.clone(), y + 1, y.log_())[1],
        lambda x: x.log().expand(0, 2, 2).sum(),
        lambda x: x.log().view(torch.int32) / 2,
        lambda x: x.log().sum(dtype=torch.int64),
        lambda x: torch.tensor([[0.0, 1]]).to_sparse().mm(x.log()),
        lambda x: x.log().mul_(torch.tensor([[0.0, 1], [1, 1]]).to_sparse()),
        lambda x: torch.addmm(x.log(), x, x, beta=0),
        lambda x: torch.addmm(x, x.log(), x, alpha=0),
        lambda x: torch.baddbmm(x.log(), x[None], x[None], beta=0),
        lambda x: own_div(x.log(), x),
        *(
            torch.inference_mode()(lambda x, cast=cast: cast(x * 1e6).isinf())
            for cast in (torch.Tensor.half, lambda x: x.type_as(torch.ones(1).half()))
        ),
    ],
)
def test_the_quick_look_misses_no_passing_fault(step, capsys):
    graphdbg.wrap(step, commands=["run -f has_inf_or_nan"])(torch.tensor([[-1.0, 1], [1, 1]]))
    assert "filter hit" in capsys.readouterr().out
