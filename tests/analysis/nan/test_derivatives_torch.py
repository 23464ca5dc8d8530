import pytest
import torch

from tests.analysis.nan.support import code, raised, trained, weight


@pytest.mark.parametrize("power", [0.5, 1.5], ids=["in both", "only in the second"])
def test_a_fault_in_a_second_derivative_is_one_fault_at_the_forward_line(power):
    w = weight(1.0, 2.0)

    def loss_of():
        x = torch.tensor([0.0, 1.0], requires_grad=True)
        energy = (w * x) ** power
        (force,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        (stiffness,) = torch.autograd.grad(force.sum(), x, create_graph=True)
        return (force + stiffness).square().sum()

    answer = raised(lambda: trained(loss_of, [w])).details
    assert code(answer["origin"]) == "energy = (w * x) ** power"
    assert "gradient of pow is singular" in answer["cause"]
    assert not answer["other_origins"] and not answer["harmless"]
