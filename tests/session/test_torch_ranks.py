"""DistributedDataParallel under torchrun, with two ranks on loopback."""

import json
import os
import socket

import pytest

from tests.support import Terminal, python, script, shell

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
    print("finished", rank)
    distributed.destroy_process_group()
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def arguments(stand_in):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        path = script(tmp_path, JOB.format(stand_in=stand_in))
        where = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        return [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            *where,
            path,
            tmp_path / "dump",
        ]

    return arguments


def check_dump(root):
    assert sorted(os.listdir(root)) == ["rank-0", "rank-1"]
    answer = json.loads(shell("why", root, "--json").stdout)
    assert (answer["rank"], answer["run"], answer["origin"]["line"]) == (1, 3, 10)
    assert shell("why", root).stdout.startswith(
        "The fault was born on rank 1. It then reached rank 0."
    )
    assert "received from another process" in shell("why", root / "rank-0").stdout


def test_guard_ends_every_rank_and_why_names_the_one_to_blame(launch, tmp_path):
    done = python(*launch("graphdbg.guard(step, dump_root=sys.argv[1])"))
    assert done.returncode == 1 and "NumericsError" in done.stderr and "finished" not in done.stdout
    check_dump(tmp_path / "dump")


def test_record_lets_the_job_finish(launch, tmp_path):
    assert python(*launch("graphdbg.record(step, sys.argv[1])")).stdout.count("finished") == 2
    check_dump(tmp_path / "dump")


def test_one_rank_prompts_and_exit_leaves_none_hanging(launch, tmp_path):
    with Terminal(*launch("graphdbg.wrap(step, dump_root=sys.argv[1], ui='plain')")) as terminal:
        terminal.expect("graphdbg>")
        terminal.enter("run -f has_inf_or_nan", "pass has_inf_or_nan")
        terminal.press("exit\r")
        assert terminal.exit_status() == 1 and terminal.raw.count(b"--- run-start") == 1
    check_dump(tmp_path / "dump")
