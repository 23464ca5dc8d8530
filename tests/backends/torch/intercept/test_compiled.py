"""What was compiled runs compiled, and a fault in it is still traced to its line."""

import gc
import threading

import pytest
import torch
from torch import nn

import graphdbg
from tests.backends.torch.support import (
    assert_blames_the_mark,
    distance,
    fault_of,
    network,
    state_of,
)


class Counting:
    """A back end."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        def call(*arguments):
            self.calls += 1
            return graph(*arguments)

        self.graphs += 1
        return call


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Holder(nn.Module):
    """Compiling one of PyTorch's own modules in place does nothing."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def loop(model, backend, part, bad=None, around=lambda step: step):
    def compiled(name, function):
        return torch.compile(function, backend=backend) if part == name else function

    optimizer = torch.optim.Adam(model.parameters())
    if part == "in place":
        model = Holder(model)
        model.compile(backend=backend)
    forward, loss_of = compiled("module", model), compiled("loss", distance)
    both = compiled("forward", lambda x, spoil: loss_of(forward(x), spoil))
    update = compiled("optimizer", optimizer.step)

    def step(x, spoil):
        optimizer.zero_grad()
        both(x, spoil).backward()
        update()

    step = around(compiled("step", step))
    for k in range(4):
        step(torch.randn(4, 4), k == bad)


PARTS = ["module", "in place", "loss", "forward", "optimizer", "step"]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("form", ["no target", "step function"])
def test_a_healthy_step_runs_the_same_graphs(part, form, capsys):
    bare, expected = network(), Counting()
    loop(bare, expected, part)
    torch.compiler.reset()
    model, backend = network(), Counting()
    if form == "no target":
        with graphdbg.guard():
            loop(model, backend, part)
    else:
        loop(model, backend, part, around=graphdbg.guard)
    assert state_of(model) == state_of(bare) and "graphdbg" not in capsys.readouterr().err
    assert vars(backend) == vars(expected) and backend.calls >= 4


@pytest.mark.parametrize("part", PARTS)
def test_a_fault_is_blamed_on_its_line(part):
    assert_blames_the_mark(fault_of(lambda: loop(network(), "aot_eager", part, bad=2)))


@pytest.mark.slow
def test_inductors_random_numbers(monkeypatch):
    """The fault needs one mask in many, which eager code would not draw from the same seed."""
    # Trying out the processor's vector instructions takes longer than the compiling itself.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False, raising=False)
    torch.manual_seed(0)
    model, seen = torch.compile(nn.Sequential(nn.Linear(1, 6), nn.Dropout(0.5))), []

    def program():
        for _ in range(2000):
            seen.append(model(torch.ones(1)))
            loss = 1 / seen[-1].abs().sum()  # origin
            loss.backward()
            torch.optim.SGD(model.parameters(), 0).step()

    error = fault_of(program)
    assert_blames_the_mark(error)
    assert not seen[-1].any() and "Compiled code drew random numbers" in error.report


def test_a_guarded_model_stays_guarded_when_it_is_compiled():
    backend = Counting()
    model = torch.compile(graphdbg.guard(nn.Linear(2, 2)), backend=backend, fullgraph=True)
    model(torch.ones(2))
    assert vars(backend) == {"graphs": 1, "calls": 1}
    with pytest.raises(graphdbg.NumericsError, match="fed value"):
        model(torch.full((2,), torch.nan))


def test_a_model_that_was_compiled_while_watched_goes_on_afterwards():
    model, backend = network(), Counting()
    model[0].register_forward_hook(lambda module, x, y: y + 1)
    compiled = torch.compile(model.eval(), backend=backend, fullgraph=True)
    with graphdbg.guard():
        watched = compiled(torch.ones(2, 4))
    gc.collect()
    assert compiled(torch.ones(2, 4)).equal(watched) and backend.calls == 2


def test_overlapping_threads_leave_no_stance_behind():
    events = [threading.Event() for _ in range(3)]

    def step(entered, leave):
        entered.set()
        assert leave.wait(30)
        return torch.ones(1)

    guarded = graphdbg.guard(step, trace=True)
    first = threading.Thread(target=lambda: (guarded(events[0], events[1]), events[2].set()))
    first.start()
    assert events[0].wait(30)
    guarded(events[1], events[2])
    first.join()
    torch.compile(lambda x: x + 1, backend=(backend := Counting()))(torch.ones(1))
    assert backend.calls == 1


def test_a_traced_step_that_a_thread_left_open_keeps_nothing_eager():
    graphs = []
    compiled = torch.compile(lambda x: x + 2, backend=lambda x, _: graphs.append(x) or x)
    with graphdbg.guard(trace=True):
        thread = threading.Thread(target=nn.Linear(2, 2), args=(torch.ones(2),))
        thread.start()
        thread.join()
    assert compiled(torch.ones(())) == 3 and graphs
