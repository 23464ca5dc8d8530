"""What matters on an accelerator. `test_devices.py` runs these, with one as the default device."""

import contextlib
import sys

import pytest
import torch
from torch import nn

import graphdbg
from tests.backends.torch.support import (
    assert_blames_the_mark,
    blamed,
    distance,
    fault_of,
    network,
    state_of,
)

DEVICE = torch.accelerator.current_accelerator()
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no CUDA device")


@pytest.fixture
def simulated():
    """What the simulated device has counted, and its settings."""
    if DEVICE.type != "toy":
        pytest.skip("a real device does not tell")
    state = sys.modules["tests.backends.torch.device.simulated"].state
    yield state
    state.capacity = state.generator = None
    state.asserts_late = state.is_dead = False


def train(model, bad=None, after_step=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for k in range(4):
        optimizer.zero_grad()
        for _ in range(2):
            distance(model(torch.randn(3, 4)), k == bad).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        after_step()
    return model


@pytest.mark.parametrize("trace", [False, True])
def test_training_is_unchanged_and_a_gradient_is_blamed(trace):
    expected = state_of(train(network()))
    with graphdbg.guard(trace=trace):
        assert state_of(train(network())) == expected
    assert_blames_the_mark(fault_of(lambda: train(network(), 2), trace=trace))


def test_a_healthy_step_waits_once_and_adds_few_launches(simulated):
    def last_step(watch):
        model, counts = network(*[nn.BatchNorm1d(2) for _ in range(20)]), []
        for layer in range(6):
            model.register_buffer(f"mask{layer}", torch.full((4, 4), -torch.inf).triu(1))

        def count():
            counts.append((simulated.waits.total(), simulated.launches.total()))

        with watch():
            train(model, after_step=count)
        return [now - before for before, now in zip(*counts[-2:], strict=True)]

    bare, guarded = last_step(contextlib.nullcontext), last_step(graphdbg.guard)
    assert guarded[0] - bare[0] == 1 and guarded[1] - bare[1] <= 30


def test_a_mask_that_is_spoilt_later_is_still_a_fault():
    class Masking(nn.Linear):
        def forward(self, x, spoil):
            if spoil:
                self.mask.data.mul_(0)  # origin
            return super().forward(x)

    def program():
        model = Masking(2, 2)
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        optimizer = torch.optim.SGD(model.parameters())
        for number in range(4):
            model(torch.ones(2), number == 3).sum().backward()
            optimizer.step()

    assert_blames_the_mark(fault_of(program))


@pytest.mark.parametrize("then", ["trains on", "saves", "ends"])
def test_an_update_that_spoils_the_weights_is_blamed_whatever_follows(then):
    model, saved = nn.Linear(2, 2), []

    def program():
        optimizer = torch.optim.SGD(model.parameters(), 1e30)
        for _ in range(2 if then == "trains on" else 1):
            (model(torch.ones(2)).sum() * 1e10).backward()
            optimizer.step()  # the update
        if then == "saves":
            saved.append(model.state_dict())

    assert blamed(fault_of(program).details).endswith("# the update") and not saved


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_replay_draws_the_same_and_puts_back_the_random_state(has_its_own, request):
    if has_its_own:
        request.getfixturevalue("simulated").generator = torch.Generator("cpu")
    module, model, losses = torch.get_device_module(DEVICE), network(), []

    def step():
        loss = distance(model(torch.ones(3, 4).cumsum(0)), True)
        loss.backward()
        losses.append(loss.item())

    start = module.get_rng_state()
    step()
    expected = module.get_rng_state()
    module.set_rng_state(start)
    error = fault_of(step)
    assert torch.equal(module.get_rng_state(), expected)
    assert graphdbg.open_dump(error.dump_path).latest.tensor("loss") == losses[0]


@pytest.mark.parametrize(("room", "on_the_cpu"), [(1.05, False), (0, True)])
def test_a_replay_fits_where_the_step_fitted(room, on_the_cpu, simulated):
    def program(shift):
        model = nn.Sequential(*[x for _ in range(4) for x in (nn.Linear(64, 64), nn.Tanh())])
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for each in (1, shift):
            (model(torch.randn(1024, 64)).square().mean() + each).log().backward()  # origin
            if each < 0 and not room:
                simulated.capacity = simulated.bytes + 100_000
            optimizer.step()
            optimizer.zero_grad()

    simulated.peak = 0
    program(1)
    simulated.capacity = simulated.peak * room or None
    error = fault_of(lambda: program(-2))
    assert_blames_the_mark(error)
    assert ("ran on the CPU" in error.report) == on_the_cpu


def test_a_device_side_assert_gets_the_calls_that_can_assert(simulated):
    simulated.asserts_late = True
    model = nn.Sequential(nn.Embedding(3, 1), nn.Sigmoid())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(RuntimeError, match="device-side assert") as raised, graphdbg.guard():
        chances = model(torch.tensor([1]))[0]
        nn.functional.binary_cross_entropy(chances + 1, torch.ones(1)).backward()
        optimizer.step()
    (note,) = raised.value.__notes__
    assert "a chance outside 0 to 1" in note and "binary_cross_entropy(chances + 1" in note
    assert "Embedding, at a token" in note and "getitem" not in note


def test_a_recorded_step_equals_the_cpus_and_takes_an_injection(tmp_path, capsys):
    def step(x):
        return (x * 2).log().sum()

    for name, device in (("here", DEVICE), ("host", "cpu")):
        graphdbg.record(step, tmp_path / name)(torch.ones(2, device=device))
    here, host = (graphdbg.open_dump(tmp_path / name).latest for name in ("here", "host"))
    assert here.tensor("log") == pytest.approx(host.tensor("log"))
    graphdbg.wrap(step, commands=["run", "inject mul 1"])(torch.zeros(2))
    assert "Cured" in capsys.readouterr().out


@needs_cuda
def test_graphdbg_keeps_out_of_a_cuda_graph():
    model, x, graph = nn.Linear(4, 2), torch.ones(3, 4), torch.cuda.CUDAGraph()
    with graphdbg.guard(), torch.no_grad():
        expected = model(x)
        with torch.cuda.graph(graph):
            captured = model(x)
        graph.replay()
    assert torch.allclose(captured, expected)
