"""What matters on an accelerator. `test_devices.py` runs these, with one as the default device."""

import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.analysis.compare.verdict import verdict_on
from graphdbg.backends.rules import budget
from tests.attaching import asking, on_linux
from tests.backends.torch.support import (
    assert_blames_the_mark,
    distance,
    fault_of,
    network,
    state_of,
)

DEVICE = torch.accelerator.current_accelerator()
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no CUDA device")


def train(model, bad=None):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for k in range(4):
        optimizer.zero_grad()
        for _ in range(2):
            distance(model(torch.randn(3, 4)), k == bad).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
    return model


@pytest.mark.parametrize("trace", [False, True])
def test_training_is_unchanged_and_a_gradient_is_blamed(trace):
    expected = state_of(train(network()))
    with graphdbg.guard(trace=trace):
        assert state_of(train(network())) == expected
    assert_blames_the_mark(fault_of(lambda: train(network(), 2), trace=trace))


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


@on_linux
def test_the_weights_for_attach_go_to_the_host_if_the_device_is_nearly_full(simulated, capsys):
    def step():
        optimizer.zero_grad()
        model(torch.ones(64)).sum().backward()
        optimizer.step()

    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(8)])
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    with graphdbg.guard():
        step()
        simulated.peak = 0
        step()
        simulated.capacity, before = simulated.peak * 1.05, state_of(model)
        with asking() as request:
            step()
            step()
    run = graphdbg.open_dump(request.dump_root).latest
    assert (
        run.tensor("0.weight").tobytes() == before[0] and "could not" not in capsys.readouterr().err
    )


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


def test_a_device_side_assert_is_known_behind_a_librarys_error(simulated):
    simulated.asserts_late = True

    def step(chances):
        return nn.functional.binary_cross_entropy(chances, chances), chances.dot(chances)

    with pytest.raises(RuntimeError, match="CUBLAS") as raised:
        graphdbg.guard(step)(torch.full((2,), 2.0))
    assert "a chance outside 0 to 1" in raised.value.__notes__[0]


def test_a_recorded_step_equals_the_cpus_and_takes_an_injection(tmp_path, capsys):
    def step(x):
        return (x * 2).log().sum()

    for name, device in (("here", DEVICE), ("host", "cpu")):
        graphdbg.record(step, tmp_path / name)(torch.ones(2, device=device))
    here, host = (graphdbg.open_dump(tmp_path / name).latest for name in ("here", "host"))
    assert here.tensor("log") == pytest.approx(host.tensor("log"))
    graphdbg.wrap(step, commands=["run", "inject mul 1"])(torch.zeros(2))
    assert "Cured" in capsys.readouterr().out


def layers_and_input():
    torch.manual_seed(0)
    layers = [x for _ in range(3) for x in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(16, 64)


@pytest.mark.parametrize("against", ["float32", "tf32", "a bug"])
def test_diff_knows_tf32(against, tmp_path, request):
    if DEVICE.type not in ("toy", "cuda"):
        pytest.skip("it has no TF32")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    (model, x), runs = layers_and_input(), []
    for name, is_tf32 in (("a", True), ("b", against == "tf32")):
        torch.backends.cuda.matmul.allow_tf32 = is_tf32
        graphdbg.record(model, tmp_path / name)(x)
        runs.append(graphdbg.open_dump(tmp_path / name).latest)
        model[3] = nn.Softsign() if against == "a bug" else model[3]
    verdict = verdict_on(*runs).as_json()
    assert verdict["verdict"] == ("differ" if against == "a bug" else "agree")
    assert against != "a bug" or verdict["first"]["module"] == "3"
    assert against != "float32" or verdict_on(*runs, rtol=1e-5).as_json()["verdict"] == "differ"


def test_a_replay_may_differ_in_its_last_bits(simulated):
    simulated.jitter = 2e-7
    assert_blames_the_mark(fault_of(lambda: train(network(), 2)))


def test_statistics_need_no_float64(simulated, monkeypatch):
    simulated.has_float64 = False
    monkeypatch.setattr(budget, "room", lambda *_: 0)

    def step(x):
        for _ in range(8):
            x = x * 1.5
        return (x * x).sum()  # origin

    with pytest.raises(graphdbg.NumericsError) as raised:
        graphdbg.guard(step)(torch.full((1 << 16,), 1e20))
    assert_blames_the_mark(raised.value)


def test_a_result_is_checked_after_the_stream_that_computes_it(simulated):
    class Root(nn.Linear):
        def forward(self, x):
            return x.sqrt()  # origin

    def step(x):
        with type(simulated.stream)():
            return model(x)

    model = Root(1, 1)
    with pytest.raises(graphdbg.NumericsError) as raised:
        graphdbg.guard(step)(-torch.ones(2))
    assert_blames_the_mark(raised.value)


def test_a_copy_to_the_host_that_is_still_on_its_way_is_no_fault(capsys):
    def step(x):
        host = torch.empty(4, device="cpu", pin_memory=DEVICE.type == "cuda")
        return host.copy_(x.exp(), non_blocking=True)

    result = graphdbg.guard(step)(torch.zeros(4))
    torch.get_device_module(DEVICE).synchronize()
    assert result.tolist() == [1] * 4 and not capsys.readouterr().err


@pytest.mark.parametrize("bad", ["host", "device"])
def test_a_model_that_is_spread_over_devices(bad):
    class Spread(nn.Module):
        def __init__(self):
            super().__init__()
            self.host, self.device = nn.Linear(2, 2, device="cpu"), nn.Linear(2, 2)

        def forward(self, x, spoilt):
            for name, place in (("host", "cpu"), ("device", DEVICE)):
                x = getattr(self, name)(x.to(place))
                x = (x * (name != spoilt)).square().sqrt()  # origin
            return x.sum()

    def program():
        model = Spread()
        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        for spoilt in (None, None, bad):
            model(torch.ones(2), spoilt).backward()
            optimizer.step()

    error = fault_of(program)
    assert_blames_the_mark(error)
    assert error.details["run"] == 3


def test_a_loss_that_a_cuda_graph_overwrites_is_still_checked():
    """Under `mode="reduce-overhead"`, each run of a graph writes to the same memory."""
    kept = []

    def reusing(graph, inputs):
        def run(*given):
            for each in kept:
                each.data.zero_()
            kept[:] = results = graph(*given)
            return results

        return run

    def loss_of(y, shift):
        return y.sum() + shift.log()  # origin

    def program():
        model, compiled = nn.Linear(2, 2), torch.compile(loss_of, backend=reusing)
        for shift in (-1.0, 1.0):
            compiled(model(torch.ones(2)), torch.tensor(shift)).backward()
        torch.optim.SGD(model.parameters()).step()

    assert_blames_the_mark(fault_of(program))


@needs_cuda
def test_graphdbg_keeps_out_of_a_cuda_graph():
    model, x, graph = nn.Linear(4, 2), torch.ones(3, 4), torch.cuda.CUDAGraph()
    with graphdbg.guard(), torch.no_grad():
        expected = model(x)
        with torch.cuda.graph(graph):
            captured = model(x)
        graph.replay()
    assert torch.allclose(captured, expected)
