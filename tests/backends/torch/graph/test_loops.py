import numpy as np
import pytest
import torch

import graphdbg
from tests.support import ask


@pytest.fixture(scope="module")
def looped(tmp_path_factory):
    model = torch.nn.ModuleDict({"cell": torch.nn.LSTMCell(4, 4), "head": torch.nn.Linear(4, 4)})
    hidden = []

    def step(rows):
        state = None
        for row in rows:
            state = model.cell(row, state)
            hidden.append(state[0].detach().numpy().copy())
        (model.head(state[0]).tanh() + model.head(state[1]).tanh()).sum().backward()

    root = tmp_path_factory.mktemp("looped")
    graphdbg.record(step, root)(torch.randn(6, 3, 4))
    return graphdbg.open_dump(root).latest, hidden


def test_a_module_in_a_loop_has_one_output_for_each_call(looped):
    run, hidden = looped
    assert np.array_equal([run.value(each) for each in run.iterations("cell")], hidden)
    assert "Iteration 5 of 0 to 5" in ask(run, "pt cell")
    assert f"mean of cell = {hidden[-1].mean():.4g}"[:-1] in ask(run, "plot -i cell")


def test_the_same_op_elsewhere_on_a_line_is_no_repeat(looped):
    assert len(looped[0].iterations("tanh")) == 1


def test_lt_folds_the_iterations_of_both_passes(looped):
    lines = ask(looped[0], "lt --fold iterations").splitlines()
    for op_type in ("tanh_", "tanh_backward"):
        rows = [each for each in lines if f" {op_type} " in each and "cell/" in each]
        assert 1 <= len(rows) <= 2 and all(each.endswith("+5 more") for each in rows)
