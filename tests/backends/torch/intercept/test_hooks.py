"""A hook on an activation needs no tracing, and a replay runs it only if it matters."""

import pytest
import torch
from torch import nn

from tests.backends.torch.support import assert_blames_the_mark, distance, fault_of


def test_one_that_only_looks_is_called_once(capsys):
    seen = []

    def program():
        hidden = nn.Linear(2, 2)(torch.ones(2, 2))
        hidden.register_hook(seen.append)
        distance(hidden, spoil=True).backward()

    assert_blames_the_mark(fault_of(program))
    assert len(seen) == 1 and "traced" not in capsys.readouterr().err


def returns_another(gradient):
    return gradient / 0  # origin


def writes_to_it(gradient):
    gradient.div_(0)  # origin


@pytest.mark.parametrize("hook", [returns_another, writes_to_it])
def test_one_that_spoils_the_gradient_is_blamed(hook):
    def program():
        hidden = nn.Linear(2, 2)(torch.ones(2, 2))
        hidden.register_hook(hook)
        hidden.square().sum().backward()

    assert_blames_the_mark(fault_of(program))
