"""Tensors that the step has made itself go by the program's names."""

import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.model.graph import REPEATS
from tests.backends.torch.support import fault_of


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)

    def forward(self, input_ids, attention_mask):
        total = (self.embed(input_ids) * attention_mask[..., None]).sum(1)
        return total / attention_mask.sum(1, keepdim=True)


@pytest.mark.parametrize("trace", [False, True])
def test_a_batch_that_is_made_just_before_the_step(trace):
    def program():
        mask = [[1, 1, 0], [1, 0, 0], [0, 0, 0], [1, 1, 1], [1, 1, 1]]
        lists = {"input_ids": [[1, 2, 3]] * 5, "attention_mask": mask}
        batch = {name: torch.tensor(each) for name, each in lists.items()}
        Tagger()(**batch).mean().backward()

    error = fault_of(program, trace=trace)
    run = graphdbg.open_dump(error.dump_path).latest
    assert set(run.batch) == {"input_ids:0", "attention_mask:0"}
    assert REPEATS not in run.node("attention_mask").attrs  # though one line has made both
    assert "sample 2" in error.report and "lift_fresh" not in error.report


def test_a_weight_and_a_constant_that_no_module_has():
    def program():
        pose, goal = torch.tensor([1.0, 0.0], requires_grad=True), torch.tensor([1.0, 0.0])
        (pose - goal).square().sum().sqrt().backward()
        torch.optim.SGD([pose]).step()

    run = graphdbg.open_dump(fault_of(program).dump_path).latest
    assert run.tensor("pose").tolist() == run.tensor("goal").tolist() == [1, 0]


def test_a_module_that_lists_its_weights_in_a_way_of_its_own():
    class Loss(nn.Linear):
        def named_parameters(self, prefix="", recurse=True):
            yield from super().named_parameters(prefix, recurse)

    error = fault_of(lambda: Loss(2, 2)(torch.ones(2)).mul(0).sqrt().sum().backward())
    assert "weight/grad" in error.report and error.details["origin"]["op_type"] == "div"
    assert "too large" not in error.report  # the layer's initialisation is no part of the step
