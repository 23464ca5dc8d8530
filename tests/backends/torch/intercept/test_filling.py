"""A loop that fills a tensor row by row is heard only for its first turns."""

import sys

import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.backends.torch import private
from tests.backends.torch.support import assert_blames_the_mark, fault_of


@pytest.fixture(autouse=True)
def no_tracing():
    """A coverage tool's trace function would keep the loop from being skipped."""
    before = sys.gettrace()
    sys.settrace(None)
    yield
    sys.settrace(before)


def train(make_targets):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        x = torch.rand(64, 4)
        with torch.no_grad():
            targets = make_targets(model(x).softmax(1), torch.zeros(64, 3))
        (model(x) - targets).square().mean().backward()
        optimizer.step()
    return model.weight.tolist()


def test_the_rest_of_the_loop_runs_with_no_mode_and_gives_the_same():
    modes, count = [], private.FUNCTION_MODES._size

    def fill(chances, targets):
        for row in range(64):
            targets[row].add_(chances[row])
            modes.append(count())
        modes.append(count())
        return targets

    with graphdbg.guard():
        guarded = train(fill)
    assert modes[0] == modes[64] == 1 and not any(modes[12:64]) and sys.gettrace() is None
    assert guarded == train(fill)


def before_the_loop(chances, targets):
    chances = (chances - torch.eye(64, 3).flip(0)).sqrt()  # origin
    for row in range(64):
        targets[row] = chances[row]
    return targets


def after_the_loop(chances, targets):
    for row in range(63):
        targets[row] = chances[row]
    return targets / targets.sum(1, keepdim=True)  # origin


def in_a_late_branch(chances, targets):
    for row in range(64):
        targets[row] = chances[row]
        if row == 60:
            targets[row] = (-chances[row]).log()  # origin
    return targets


def in_a_late_call(chances, targets):
    def spoilt(row):
        return (-row).log()  # origin

    for row in range(64):
        targets[row] = spoilt(chances[row]) if row == 60 else chances[row]
    return targets


def in_each_turn(chances, targets):
    for row in range(64):
        targets[row] = (chances[row] - int(row == 60)).log()  # origin
    return targets


def by_overflow(chances, targets):
    large = chances * 0 + 1e37
    for row in range(64):
        targets[0].add_(large[row])  # origin
    return targets


@pytest.mark.parametrize(
    "fill",
    [before_the_loop, after_the_loop, in_a_late_branch, in_a_late_call, in_each_turn, by_overflow],
)
def test_a_fault_around_such_a_loop_keeps_its_line(fill):
    assert_blames_the_mark(fault_of(lambda: train(fill)))


def test_an_error_in_the_loop_leaves_the_guard_on():
    def fill(chances, targets):
        with pytest.raises(IndexError):
            for row in range(65):
                targets[row] = chances[row]
        return (-targets).sqrt()  # origin

    assert_blames_the_mark(fault_of(lambda: train(fill)))


def test_a_debugger_keeps_its_trace_function():
    def trace(frame, event, argument):
        return None

    sys.settrace(trace)
    assert_blames_the_mark(fault_of(lambda: train(after_the_loop)))
    assert sys.gettrace() is trace
