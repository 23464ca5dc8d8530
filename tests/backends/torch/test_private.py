"""Pins the private API, so that a new PyTorch fails here and says what moved."""

import sys

import torch

from graphdbg.backends.torch import private


def test_a_backward_op_leads_to_its_forward_op_and_a_call_to_its_module():
    seen = {}

    class Mode(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            node = private.running_backward_node()
            number = (
                private.forward_sequence_number(node)
                if node
                else private.next_sequence_number() - 1
            )
            seen[private.schema_of(op).name] = (number, sys._getframe(2).f_code)
            return op(*args, **kwargs or {})

    x = torch.ones((), requires_grad=True)
    with Mode():
        torch.nn.Tanh()(x).backward()
    assert seen["aten::tanh_backward"][0] == seen["aten::tanh"][0]
    assert seen["aten::tanh"][1] is private.MODULE_CALL


def test_an_op_without_its_wrapper():
    assert private.callable_of(torch.ops.aten.neg.default)(torch.ones(())) == -1


def test_a_write_to_a_view_leads_to_its_forward_op():
    base = torch.ones(2, requires_grad=True).clone()
    view, number = base[:1], private.next_sequence_number()
    view.tanh_()
    assert private.forward_sequence_number(base.grad_fn) == number


def test_named_leaves():
    assert private.named_leaves("batch", ({"image": 1}, 2)) == [
        ("batch.0.image", 1),
        ("batch.1", 2),
    ]
    assert private.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def test_the_optimizer_hook_comes_and_goes():
    optimizer, seen = torch.optim.SGD([torch.ones(1, requires_grad=True)]), []
    with private.before_optimizer_step(lambda each, *_: seen.append(each)):
        optimizer.step()
    optimizer.step()
    assert seen == [optimizer]
