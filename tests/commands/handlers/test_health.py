"""`health`, and the names that users know, on a PyTorch step."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphdbg
from tests.support import ask, console_on, rows


class Model(nn.Module):
    def __init__(self, depth):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU()) for _ in range(depth)
        )
        self.lstm, self.head = nn.LSTM(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.frozen(x)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return self.head(self.lstm(x)[0])


def trained(model, root, updates=True, watch=graphdbg.record):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        for half in x.split(8):
            (loss := model(half).square().mean()).backward()
        if updates:
            optimizer.step()
        return loss.detach()

    watch(step, root)(torch.randn(16, 8))
    return graphdbg.open_dump(root).latest


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    model = Model(20)
    model.blocks[13][1].bias.data.fill_(-100)
    return trained(model, tmp_path_factory.mktemp("deep"))


@pytest.mark.parametrize("updates", [True, False])
def test_each_gradient_goes_by_its_parameters_name(tmp_path, updates):
    run = trained(model := Model(2), tmp_path, updates)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and (updates or "lstm" not in name or name in run.gradients):
            assert run.tensor(f"{name}.grad").tolist() == parameter.grad.tolist(), name
    assert ask(run, "pt head.weight.grad").startswith("head.weight.grad = backward/")
    assert "it is frozen" in ask(run, "pt frozen.weight.grad")
    assert run.node("frozen.weight").op_type == "parameter"
    assert ask(run, "health").startswith("health of run #1: no flags")


def test_a_modules_name_stands_for_its_output(tmp_path):
    model, seen = Model(2), []
    model.blocks[1].register_forward_hook(lambda module, given, made: seen.append(made.tolist()))
    run = trained(model, tmp_path)
    assert run.tensor("blocks.1").tolist() == seen[0] and "(8, 8)" in ask(run, "pt blocks.1.0")
    assert "Did you mean blocks.1" in ask(run, "pt block.1")
    assert "head.weight.grad" in console_on(run).complete("pt head.weight.g")[1][0]


def test_a_recomputed_op_sits_in_its_modules_scope(deep):
    norms = [name for name, x in deep.graph.nodes.items() if x.op_type == "native_layer_norm"]
    assert len(norms) == 20 * 2 * 2 and all(name.startswith("blocks.") for name in norms)


def test_a_dead_layer_is_said_first_marked_in_its_folded_row_and_opened_by_a_link(deep):
    console = console_on(deep)
    page = console.execute("health")
    lines = rows(page.text())
    assert lines[1] == "dead blocks.13.2: the output of its relu is all zeros"
    (row,) = [each for each in lines if each.startswith("blocks.13 +")]
    assert "dead" in row and len(lines) < 32
    link = next(span.link for line in page for span in line if span.text == "blocks.13 +")
    opened = rows(console.follow(link).text())
    assert opened[0].startswith("health > blocks.13 of run") and opened[-1].startswith(
        "2 (8,8) 0 100%"
    )
    links = {span.link for line in console.follow(link) for span in line} - {None}
    assert not any(console.follow(each).failed for each in links)
    assert "Did you mean blocks.13" in ask(deep, "health block.13")


def test_graph_opens_on_the_top_modules_with_each_weight_in_its_own(deep):
    top = [each.split()[0] for each in ask(deep, "graph").splitlines()[1:] if each[0] != " "]
    assert len(top) < 45 and {"blocks.0/", "head/", "optimizer/"} <= set(top)
    assert all(each.endswith("/") for each in top[:20])
    assert "head.weight parameter" in rows(ask(deep, "graph head"))


def test_a_weight_goes_by_the_end_of_its_name_and_a_tied_one_by_both(tmp_path):
    model = Model(2)
    model.blocks[1][1].weight = model.blocks[0][1].weight
    run = trained(model, tmp_path)
    assert np.array_equal(run.tensor("1.1.weight.grad"), run.tensor("blocks.0.1.weight.grad"))
    assert ask(run, "ni 0.1.bias").startswith("Node blocks.0.1.bias")
    assert "blocks.0.1.bias:0" in ask(run, "pt 0.1.bias")
    assert "no tensor named 'bias'" in ask(run, "pt bias")


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_checkpointed_method_is_recomputed_in_the_scope_of_its_first_pass(is_reentrant, tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(8, 8)

        def forward(self, x):
            return checkpoint(self.body, x, use_reentrant=is_reentrant)

        def body(self, x):
            return (x + self.inner(x)).tanh()

    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(Block()))
    nodes = trained(model, tmp_path).graph.nodes
    named = [name for name, each in nodes.items() if each.op_type in ("tanh", "addmm")]
    assert named[1:5] == ["1/0/inner/addmm", "1/0/tanh", "1/0/inner/addmm_1", "1/0/tanh_1"]
