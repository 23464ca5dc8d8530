"""What the simulated device can only imitate. These run where there is a CUDA device."""

import gc
import re
import textwrap

import pytest
import torch
from torch import nn

import graphdbg
from tests.backends.torch.device import jobs
from tests.backends.torch.device.jobs import GPU, JOBS
from tests.backends.torch.support import assert_blames_the_mark, fault_of, state_of
from tests.support import python

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no accelerator")


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    torch._dynamo.reset()


def run(job, batches):
    torch.manual_seed(0)
    return state_of(JOBS[job](batches))


@pytest.mark.parametrize("job", JOBS)
def test_a_healthy_job_is_unchanged(job, capsys):
    expected = run(job, jobs.batches())
    torch._dynamo.reset()
    with graphdbg.guard():
        assert run(job, jobs.batches()) == expected
    said = capsys.readouterr().err
    assert job in ("graphed_callable", "fully_sharded") or not said


@pytest.mark.parametrize("job", JOBS)
def test_a_job_that_skips_a_bad_batch_is_unchanged_by_the_replay(job):
    if job in ("prefetching", "loss_scaler"):
        pytest.skip("it skips nothing")
    batches = jobs.Skipping(jobs.batches("forward", count=9))
    expected = run(job, batches)
    torch._dynamo.reset()
    with graphdbg.guard():
        assert run(job, batches) == expected


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("fault", ["forward", "gradient"])
@pytest.mark.parametrize("job", JOBS)
def test_a_fault_is_blamed(job, fault, trace):
    error = fault_of(lambda: run(job, jobs.batches(fault)), trace=trace)
    assert_blames_the_mark(error)
    assert "differ" not in error.report, error.report


@pytest.mark.parametrize("job", JOBS)
def test_a_search_passes_over_what_kernels_keep_for_themselves(job, capsys):
    """Such as padding and workspaces, which hold whatever was in the memory before."""
    for size in (1 << 7, 1 << 14, 1 << 22):
        leftovers = [torch.full((size,), torch.nan, device=GPU) for _ in range(64)]
        del leftovers
    if job != "loss_scaler":
        with graphdbg.wrap(commands=["run -f has_inf_or_nan", "lt -f has_inf_or_nan"]):
            run(job, jobs.batches(count=2))
    printed = capsys.readouterr()
    assert "filter hit" not in printed.out and "could not be" not in printed.err, printed.out


def test_a_whole_step_in_a_cuda_graph_is_unchanged_and_said_to_go_unchecked(capsys):
    def job():
        torch.manual_seed(0)
        model, graph, stream = (
            jobs.network(nn.Dropout()),
            torch.cuda.CUDAGraph(),
            torch.cuda.Stream(),
        )
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        x, knobs = (each.to(GPU) for each in jobs.batches()[0])

        def step():
            optimizer.zero_grad()
            model(x, knobs).square().mean().backward()
            optimizer.step()

        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            step()
        for batch, _ in jobs.batches():
            x.copy_(batch)
            graph.replay()
        return state_of(model)

    expected = job()
    with graphdbg.guard():
        assert job() == expected
    assert "CUDA graph" in capsys.readouterr().err


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_triton_kernel_is_blamed_on_its_launch(fault, trace):
    from tests.backends.torch.device.triton_kernels import Root

    def program():
        model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), Root()).to(GPU)
        optimizer = torch.optim.SGD(model.parameters())
        for shifts in [(0, 0), (0, 0), (-2, 0) if fault == "forward" else (0, -2)]:
            model[2].shifts = shifts
            model(torch.ones(4, 8, device=GPU)).sum().backward()
            optimizer.step()

    assert_blames_the_mark(fault_of(program, trace=trace))


@pytest.mark.parametrize("fault", ["forward", "gradient"])
@pytest.mark.parametrize("rows", [64, 65536], ids=["of weights", "of activations"])
def test_a_replay_fits_in_what_the_job_needs(fault, rows):
    width = 4096 if rows == 64 else 1024

    def program(fault):
        layers = [x for _ in range(6) for x in (nn.Linear(width, width, device=GPU), nn.GELU())]
        body = nn.Sequential(nn.Linear(jobs.WIDTH, width), *layers, nn.Linear(width, jobs.WIDTH))
        x = torch.randn(rows, jobs.WIDTH)
        jobs.train(jobs.network(body), [(x, knobs) for _, knobs in jobs.batches(fault)], fused=True)

    def release():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    release()
    program(None)
    share = torch.cuda.max_memory_reserved() / torch.cuda.mem_get_info()[1]
    release()
    torch.cuda.set_per_process_memory_fraction(1.05 * share)
    try:
        error = fault_of(lambda: program(fault))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_blames_the_mark(error)
    assert "ran on the CPU" not in error.report


def guarded_script(text):
    with open("script.py", "w", encoding="utf-8") as file:
        file.write("import torch\nfrom torch import nn\n" + textwrap.dedent(text))
    return python("-m", "graphdbg", "run", "--guard", "script.py")


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        ("nn.functional.binary_cross_entropy((y - 2 * k).sqrt(), y.detach())", "a NaN"),
        ("nn.functional.cross_entropy(y, tokens + 9 * k)", "a label"),
        ("model(tokens + 9 * k).sum()", "a token"),
        ("y.gather(1, torch.multinomial((y - 2 * k).sqrt(), 1)).sum()", "a NaN"),
    ],
)
def test_a_device_side_assert_gets_its_likely_causes(loss, cause):
    done = guarded_script(f"""
        model = nn.Sequential(nn.Embedding(3, 4), nn.Sigmoid()).cuda()
        optimizer, tokens = torch.optim.SGD(model.parameters()), torch.arange(3).cuda()
        for k in (0, 0, 0, 1, 0):
            y = model(tokens)
            {loss}.backward()
            optimizer.step()
    """)
    assert done.returncode == 1 and "device-side assert" in done.stderr, done.stderr
    assert re.search(rf"at {cause}.*\n.*script.py:8 ", done.stderr), done.stderr
    assert "graphdbg/backends" not in done.stderr and "could not" not in done.stderr, done.stderr


def test_a_program_on_the_cpu_starts_no_device():
    done = guarded_script("""
        model = nn.Linear(2, 2)
        try:
            for shift in (1, 1, -9):
                (model(torch.ones(2)).square() + shift).log().sum().backward()
                model.zero_grad()
        finally:
            print("started:", torch.cuda.is_initialized())
    """)
    assert "started: False" in done.stdout and "log of a negative" in done.stderr, done.stderr
