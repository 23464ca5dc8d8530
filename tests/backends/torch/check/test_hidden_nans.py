"""Decisions in places where no mode is listening at first."""

import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.backends.torch.check import hidden_nans
from tests.backends.torch.support import assert_blames_the_mark, fault_of


class Router(nn.Linear):
    def forward(self, x, routes: bool):
        y = nn.functional.linear(x, self.weight)
        if routes:
            scores = (-y.abs()).log()  # origin
            return y * scores.argmax()
        return y


class Gate(nn.Linear):
    def forward(self, x, routes):
        y = super().forward(x)
        return y * ((-y.abs()).log() > 0) if routes else y  # origin


@pytest.mark.parametrize(("kind", "calls"), [(Router, 1), (Gate, 8)])
def test_a_branch_that_did_not_run_the_first_time(kind, calls, monkeypatch):
    monkeypatch.setattr(hidden_nans, "_STEPS_BETWEEN_LOOKS", 8)

    @torch.no_grad()
    def program():
        model = kind(2, 2)
        for routes in [False] * 2 + [True] * calls:
            model(torch.ones(2), routes)

    assert_blames_the_mark(fault_of(program))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [torch.jit.script, lambda x: torch.compile(x, backend="eager")])
def test_a_decision_in_compiled_code_is_said_to_be_unseen(make, capsys):
    with graphdbg.guard():
        make(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))(torch.ones(2))
    assert not capsys.readouterr().err
    with graphdbg.guard():
        make(Router(2, 2))(torch.ones(2), True)
    assert "Compiled or scripted code compares floats" in capsys.readouterr().err
