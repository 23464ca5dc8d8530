"""Decisions in places where no mode is listening at first."""

import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.backends.torch.check import hidden_nans
from tests.backends.torch.support import assert_blames_the_mark, fault_of, scripted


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


def levels(y):
    return (-y.abs()).log().long()  # origin


class Rounder(nn.Linear):
    def forward(self, x, routes):
        return self._rounded(super().forward(x)) if routes else x

    def _rounded(self, y):
        return y + levels(y)


class Hidden(nn.Linear):
    """No name in its code leads to its decision."""

    ways = (abs, levels)

    def forward(self, x, routes):
        return x + self.ways[routes](x)


@pytest.mark.parametrize(("kind", "calls"), [(Router, 1), (Gate, 1), (Rounder, 1), (Hidden, 8)])
def test_a_branch_that_did_not_run_the_first_time(kind, calls, monkeypatch):
    monkeypatch.setattr(hidden_nans, "_STEPS_BETWEEN_LOOKS", 8)

    @torch.no_grad()
    def program():
        model = kind(2, 2)
        for routes in [False] * 2 + [True] * calls:
            model(torch.ones(2), routes)

    assert_blames_the_mark(fault_of(program))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [scripted, lambda x: torch.compile(x, backend="aot_eager")])
def test_a_decision_in_compiled_code_is_said_to_be_unseen(make, capsys):
    with graphdbg.guard():
        make(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))(torch.ones(2))
    assert not capsys.readouterr().err
    with graphdbg.guard():
        make(Router(2, 2))(torch.ones(2), True)
    assert "Compiled or scripted code compares floats" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "is_said"), [(Router, True), (Gate, True), (nn.Linear, False)])
def test_so_is_one_that_was_compiled_before_the_watching(kind, is_said, capsys):
    model = torch.compile(kind(2, 2), backend="eager")
    given = [torch.ones(2), False][: 1 + is_said]
    model(*given)
    with graphdbg.guard():
        model(*given)
    assert ("compiled before the watching" in capsys.readouterr().err) == is_said


def test_a_comparison_is_the_same_function_for_a_subclass():
    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x, seen = torch.ones(2).as_subclass(Noting), []
    bare = x > 0
    with graphdbg.guard():
        watched = x > 0
        assert torch.ones(2).__gt__("text") is NotImplemented
        nn.Linear(2, 2)(torch.ones(2))
    assert seen.count(torch.Tensor.gt) == 2 and bare.equal(watched)


class Buckets(nn.Linear):
    """As T5 does, it casts the log of zero to an integer, and drops that."""

    def forward(self, x, places=None):
        places = torch.arange(len(x)) if places is None else places
        large = places.float().log().long()
        return super().forward(x) + torch.where(places < 1, places, large)[:, None]


@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_harmless_decision_of_constants_is_replayed_only_once(is_fixed, capsys):
    model, calls = Buckets(2, 2), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters())
    with graphdbg.guard():
        for length in range(2, 8):
            places = None if is_fixed else torch.tensor(range(length))
            model(torch.ones(length, 2), places).sum().backward()
            optimizer.step()
    assert len(calls) == 6 + (1 if is_fixed else 6)
    assert ("being replayed" in capsys.readouterr().err) != is_fixed
