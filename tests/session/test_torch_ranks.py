"""DistributedDataParallel and FSDP2 under torchrun, with two ranks on loopback."""

import json
import os
from functools import partial

import pytest

from tests import support
from tests.attaching import on_linux
from tests.forking import interpreter
from tests.support import ROOT, Terminal, script

python = partial(support.python, preload="torch")
shell = partial(support.shell, preload="graphdbg")

JOB = """
    import sys, torch, torch.distributed as distributed, graphdbg
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(count):
        optimizer.zero_grad()
        (model(torch.ones(1, 2)).sum() / count).backward()
        optimizer.step()

    step = {stand_in}
    for number in range(1, 6):
        step(0 if (rank, number) == (1, 3) else 1)
    print("finished", rank, flush=True)
    distributed.destroy_process_group()
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def arguments(stand_in, job=JOB, runner=(), forks=True):
        """No rank imports PyTorch again. Those that torchrun itself forks have no terminal."""
        path = script(tmp_path, job.format(stand_in=stand_in))
        where = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        if forks:
            where += ["--run-path", "--start-method=fork"]
        else:
            where += ["--no-python", *interpreter("torch")]
        return [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            *where,
            *runner,
            path,
            tmp_path / "dump",
        ]

    with support.reserved_port() as port:
        yield arguments


def check_dump(root):
    assert sorted(os.listdir(root)) == ["rank-0", "rank-1"]
    answer = json.loads(shell("why", root, "--json", preload="graphdbg").stdout)
    assert (answer["rank"], answer["run"], answer["origin"]["line"]) == (1, 3, 10)
    assert shell("why", root, preload="graphdbg").stdout.startswith(
        "The fault was born on rank 1. It then reached rank 0."
    )
    assert (
        "received from another process" in shell("why", root / "rank-0", preload="graphdbg").stdout
    )


def test_guard_ends_every_rank_and_why_names_the_one_to_blame(launch, tmp_path):
    done = python(*launch("graphdbg.guard(step, dump_root=sys.argv[1])", forks=False))
    assert done.returncode == 1 and "NumericsError" in done.stderr and "finished" not in done.stdout
    check_dump(tmp_path / "dump")


def test_record_lets_the_job_finish(launch, tmp_path):
    assert python(*launch("graphdbg.record(step, sys.argv[1])")).stdout.count("finished") == 2
    check_dump(tmp_path / "dump")


def test_one_rank_prompts_and_exit_leaves_none_hanging(launch, tmp_path):
    arguments = launch("graphdbg.wrap(step, dump_root=sys.argv[1], ui='plain')", forks=False)
    with Terminal(*arguments, preload="torch") as terminal:
        terminal.expect()
        terminal.enter("run -f has_inf_or_nan", "has_inf_or_nan in run #3")
        terminal.press("exit\r")
        assert terminal.exit_status() == 1 and terminal.raw.count(b"--- run-start") == 1
    check_dump(tmp_path / "dump")


UNEDITED = """
    import os, torch, torch.distributed as distributed
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 2))
    model = {stand_in}
    optimizer = torch.optim.AdamW(model.parameters())
    for number in range(1, 5):
        size = 0.0 if (rank, number) == (1, 4) else 1.0
        loss = (model(torch.full((3, 4), rank + 1.0)) * size).square().sum().sqrt()
        os.write(1, f"{{rank}} {{number}} {{loss.item().hex()}}\\n".encode())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    "parallel", ["DistributedDataParallel(model)", "[fully_shard(x) for x in (model[0], model)][1]"]
)
def test_an_unedited_job_is_unchanged_until_a_gradient_is_traced_to_its_rank(
    launch, tmp_path, parallel
):
    def losses(done):
        return sorted(x for x in done.stdout.splitlines() if x.split()[1] != "4")

    bare = python(*launch(parallel, UNEDITED))
    runner = [ROOT / "graphdbg/__main__.py", "run", "--guard", "--dump-root", tmp_path / "dump"]
    guarded = python(*launch(parallel, UNEDITED, runner))
    assert losses(guarded) == losses(bare) and len(losses(bare)) == 6
    assert (bare.returncode, guarded.returncode) == (0, 1)
    answer = json.loads(shell("why", tmp_path / "dump", "--json", preload="graphdbg").stdout)
    assert (answer["rank"], answer["run"], answer["origin"]["line"]) == (1, 4, 13)


ASKED = """
    import contextlib, os, torch, torch.distributed as distributed, graphdbg
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel
    from graphdbg.cli.attach import job_of
    from tests.attaching import asking
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()

    class Shared(torch.nn.BatchNorm1d):
        def forward(self, x):
            distributed.all_reduce(mean := x.detach().mean())
            return super().forward(x) - mean

    def losses(parallel, is_asked):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(4, 4), Shared(4), torch.nn.Dropout(), torch.nn.Linear(4, 2)]
        model = parallel(torch.nn.Sequential(*layers[:: 1 if parallel in sharing else 3]))
        optimizer, found = torch.optim.AdamW(model.parameters()), []
        with graphdbg.guard(), contextlib.ExitStack() as stack:
            for number in range(5):
                if is_asked and number == 2:
                    request = stack.enter_context(asking())
                    assert job_of(os.getpid()).rank == "1"
                loss = model(torch.rand(3, 4) + rank).square().sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                found.append(loss.item())
        if is_asked:
            assert request.problem == ""
            assert graphdbg.open_dump(request.dump_root).latest.graph.gradient_nodes
        return found

    sharing = [lambda model: DistributedDataParallel(model)]
    for parallel in [DistributedDataParallel, *sharing, fully_shard]:
        assert losses(parallel, rank == 1) == losses(parallel, False)
    os.write(1, b"finished\\n")
"""


@on_linux
def test_attaching_to_one_rank_neither_hangs_nor_changes_any(launch):
    done = python(*launch("", f"\n    import sys; sys.path.append({str(ROOT)!r}){ASKED}"))
    assert done.stdout.count("finished") == 2, done.stderr
