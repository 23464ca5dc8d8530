"""What matters on an accelerator. The tests that need CUDA run only where it is present."""

import pytest
import torch

import graphdbg
from graphdbg.backends.torch import tensors
from tests.backends.torch.support import (
    assert_blames_the_mark,
    distance,
    fault_of,
    network,
    state_of,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def train(model, device, bad=None, after_step=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters())
    for k in range(4):
        optimizer.zero_grad()
        for _ in range(2):
            distance(model(torch.randn(3, 4, device=device)), k == bad).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        after_step()
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_healthy_step_reads_from_the_device_twice(device, monkeypatch):
    reads, transfer = [0], tensors._transfer

    def counted(stacked):
        reads[-1] += 1
        return transfer(stacked)

    monkeypatch.setattr(tensors, "CPU_IS_HOST", False)  # so the CPU takes an accelerator's path
    monkeypatch.setattr(tensors, "_transfer", counted)
    with graphdbg.guard():
        train(network(device=device), device, after_step=lambda: reads.append(0))
    assert reads[1:4] == [2] * 3  # the first count includes the making of the model
    assert_blames_the_mark(fault_of(lambda: train(network(device=device), device, 2)))


@needs_cuda
@pytest.mark.parametrize("trace", [False, True])
def test_on_cuda_training_is_unchanged_and_a_gradient_is_blamed(trace):
    expected = state_of(train(network(device="cuda"), "cuda"))
    with graphdbg.guard(trace=trace):
        assert state_of(train(network(device="cuda"), "cuda")) == expected
    assert_blames_the_mark(fault_of(lambda: train(network(device="cuda"), "cuda", 2), trace=trace))


@needs_cuda
def test_a_replay_puts_back_the_random_state_of_the_device():
    model = network(device="cuda")
    x = torch.ones(3, 4, device="cuda")

    def step():
        distance(model(x), True).backward()

    torch.manual_seed(1)
    step()
    expected = torch.cuda.get_rng_state()
    torch.manual_seed(1)
    fault_of(step)
    assert torch.equal(torch.cuda.get_rng_state(), expected)


@needs_cuda
def test_graphdbg_keeps_out_of_a_cuda_graph():
    model, x = torch.nn.Linear(4, 2).cuda(), torch.ones(3, 4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with graphdbg.guard(), torch.no_grad():
        expected = model(x)
        with torch.cuda.graph(graph):
            captured = model(x)
        graph.replay()
    assert torch.allclose(captured, expected)
