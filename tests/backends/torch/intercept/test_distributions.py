"""A distribution's method is one call in the log, and a replay still shows its ops."""

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, Normal

import graphdbg
from tests.backends.torch.support import assert_blames_the_mark, fault_of

KINDS = {
    "categorical": lambda x: Categorical(logits=x),
    "from chances": lambda x: Categorical(x.softmax(1)),
    "bernoulli": lambda x: Bernoulli(logits=x),
    "normal": lambda x: Normal(x, 0.5),
    "nested": lambda x: Independent(Normal(x, x.exp()), 1),
}


def reinforce(make, spoil=False):
    torch.manual_seed(0)
    policy = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(policy.parameters(), 0.1)
    for _ in range(3):
        choices = make(policy(torch.randn(5, 4)))
        surprise = -choices.log_prob(choices.sample()).sum()
        loss = surprise - (choices.entropy().mean() - 99 * spoil).sqrt()  # origin
        losses.append(surprise.item())
        loss.backward()
        optimizer.step()
    return policy.weight.tolist(), sorted(vars(choices))


losses = []


@pytest.mark.parametrize("kind", KINDS)
def test_it_draws_the_same_and_so_does_its_replay(kind):
    with graphdbg.guard():
        guarded = reinforce(KINDS[kind])
    assert guarded == reinforce(KINDS[kind])
    error = fault_of(lambda: reinforce(KINDS[kind], spoil=True))
    assert_blames_the_mark(error)
    run = graphdbg.open_dump(error.dump_path).latest
    assert any(run.value(x) == losses[-1] for x in run.with_values() if x.shape == ())


@pytest.mark.parametrize("validates", [True, False])
def test_a_fault_inside_or_before_it(validates):
    def program():
        scale = torch.ones(2, requires_grad=True)
        normal = Normal(0, (scale - 2).sqrt(), validate_args=validates)  # origin
        normal.log_prob(torch.ones(2)).sum().backward()

    with pytest.raises((graphdbg.NumericsError, ValueError)) as raised, graphdbg.guard():
        program()
    assert "# origin" in str(raised.value) + "".join(getattr(raised.value, "__notes__", ()))


def test_the_programs_own_mode_hears_the_ops():
    heard = []

    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            heard.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with graphdbg.guard(), Listening():
        Categorical(torch.ones(2)).sample()
    assert "multinomial" in heard and "sample" not in heard


def test_one_that_is_initialised_again():
    with graphdbg.guard():
        normal = Normal(0.0, 1.0)
        normal.__init__(torch.tensor(5.0), 1e-9)
        assert normal.sample() == 5
