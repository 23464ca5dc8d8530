"""Later calls of an evaluation get no step unless they need one, and miss nothing for that."""

import numpy as np
import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.backends.torch.step import Step
from tests.backends.torch.support import assert_blames_the_mark, fault_of


class Policy(nn.Linear):
    def forward(self, x):
        return (super().forward(x).abs() + self.shift).sqrt()  # origin


@torch.no_grad()
def rollout(after=lambda scores, is_bad: None, change=lambda policy: None):
    policy = Policy(2, 3)
    policy.shift = 0
    for move in range(8):
        if move == 5:
            change(policy)
        after(policy(torch.ones(2)), move == 5)


def test_healthy_calls_are_only_counted(monkeypatch):
    steps, start = [], Step.start
    monkeypatch.setattr(Step, "start", lambda *args: steps.append(start(*args)))
    error = fault_of(lambda: rollout(change=lambda policy: setattr(policy, "shift", -9)))
    assert_blames_the_mark(error)
    assert error.details["run"] == 6 and len(steps) == 2
    assert list(graphdbg.open_dump(error.dump_path).latest.feeds) == ["x:0"]


def takes_a_number(scores, is_bad):
    (scores - 9 * is_bad).log().sum().item()  # origin


def decides(scores, is_bad):
    (scores - 9 * is_bad).log().argmax().item()  # origin


def calls_a_loss(scores, is_bad):
    nn.MSELoss()((scores - 9 * is_bad).log(), scores).tolist()  # origin


@pytest.mark.parametrize("after", [takes_a_number, decides, calls_a_loss])
def test_a_fault_in_what_follows_the_call(after):
    error = fault_of(lambda: rollout(after))
    assert_blames_the_mark(error)
    assert error.details["run"] == 6


def test_the_programs_own_assertion_is_explained():
    def checks(scores, is_bad):
        assert ((scores - 9 * is_bad).log() > -99).all()  # origin

    with pytest.raises(AssertionError) as raised, graphdbg.guard():
        rollout(checks)
    assert "# origin" in "".join(raised.value.__notes__)


def test_a_buffer_that_is_added_later_is_checked():
    def spoil(policy):
        def count(module, x, y):
            module.total.div_(0)  # origin

        policy.register_buffer("total", torch.zeros(()))
        policy.register_forward_hook(count)

    assert_blames_the_mark(fault_of(lambda: rollout(change=spoil)))


def test_an_observation_is_replayed_as_it_was_and_keeps_its_name():
    class Root(nn.Linear):
        def forward(self, x):
            result = super().forward(x.sqrt())  # origin
            x.fill_(1)
            return result

    @torch.no_grad()
    def program():
        policy, observation = Root(2, 2), np.ones(2, "float32")
        for move in range(8):
            observation[1] = 5 - move
            policy(torch.as_tensor(observation))

    error = fault_of(program)
    assert_blames_the_mark(error)
    assert graphdbg.open_dump(error.dump_path).latest.tensor("x").tolist() == [1, -1]


@pytest.mark.parametrize("is_small", [True, False])
def test_an_infinity_in_a_target_that_goes_through_several_networks(is_small):
    def program():
        actor, critic, *targets = (nn.Linear(2, 2) for _ in range(7))
        for each in targets:
            each.train(is_small)
        optimizer = torch.optim.SGD(critic.parameters())
        for spoils in (False, False, True):
            x = torch.rand(4, 2)
            with torch.no_grad():
                entropy = (actor(x).sigmoid() * (not spoils)).log()  # origin
                target = sum(each(x) for each in targets) - entropy
            (critic(x) - target).square().mean().backward()
            optimizer.step()

    assert_blames_the_mark(fault_of(program))
