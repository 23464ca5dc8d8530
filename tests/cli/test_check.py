import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from graphdbg.cli.main import main
from tests.support import python, script

TRAINING = """
    import sys
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        y = torch.randn(8) if "--bug" in sys.argv else torch.randn(8, 1)
        loss = (model(torch.randn(8, 4)) - y).square().mean()  # COMMENT
        optimizer.zero_grad()
        (loss.log() if step == 4 and "--nan" in sys.argv else loss).backward()
        model[0].weight.grad.mul_(float("nan") if step == 4 and "--nan" in sys.argv else 1)
        optimizer.step()
        print(step, loss.item())
    sys.exit(3 if "--fail" in sys.argv else 0)
"""
RANKS = """
    import os
    import sys
    import torch

    def train(rank, meeting):
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
        torch.manual_seed(0 if "--same" in sys.argv else rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            loss = (model.module if "--round" in sys.argv else model)(torch.randn(8, 4)).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()

    meeting = f"file://{os.path.abspath('meeting')}"
    torch.multiprocessing.start_processes(train, (meeting,), 2, start_method="fork")
"""


def check(folder, source, *flags, arguments=(), preload="torch"):
    path = script(folder, source)
    words = ("-m", "graphdbg", "check", "--json", "result.json", *flags, path, *arguments)
    done = python(*words, preload=preload, cwd=folder)
    return done, json.loads((folder / "result.json").read_text("utf-8"))


def test_a_healthy_script_computes_what_it_would_have(tmp_path):
    done, result = check(tmp_path, TRAINING)
    assert done.stdout == python(tmp_path / "program.py", preload="torch").stdout
    assert (done.returncode, result["findings"]) == (0, [])
    assert "repeated-randomness" in result["checked"]
    assert {"kind": "ranks", "reason": "one process"} in result["unchecked"]
    assert "ranks: one process" in done.stderr


def test_a_finding_is_told_once_and_the_steps_are_counted(tmp_path):
    done, result = check(tmp_path, TRAINING, "--steps", "3", arguments=["--bug"])
    (found,) = result["findings"]
    assert list(found) == ["kind", "file", "line", "what", "evidence", "try"]
    assert (found["kind"], found["file"], found["line"]) == (
        "broadcast",
        str(tmp_path / "program.py"),
        10,
    )
    assert done.returncode == 1 and done.stderr.count("program.py:10    loss = ") == 1
    assert [each.split()[0] for each in done.stdout.splitlines()] == ["0", "1"]


@pytest.mark.parametrize(
    ("comment", "flags", "status"),
    [
        ("graphdbg: ignore[mode, broadcast]", [], 0),
        ("", ["--ignore", r"broadcast:program\.py:10"], 0),
        ("graphdbg: ignore[mode]", ["--ignore", "broadcast:elsewhere", "--ignore", "mode"], 1),
    ],
)
def test_a_finding_can_be_accepted(tmp_path, comment, flags, status):
    done, _ = check(tmp_path, TRAINING.replace("COMMENT", comment), *flags, arguments=["--bug"])
    assert (done.returncode, "(1 ignored)" in done.stderr) == (status, not status)


@pytest.mark.parametrize(("flag", "words"), [("--nan", "NumericsError"), ("--fail", "1 finding")])
def test_a_script_that_fails_keeps_its_findings(tmp_path, flag, words):
    done, result = check(tmp_path, TRAINING, arguments=["--bug", flag])
    assert (done.returncode, len(result["findings"])) == (2, 1) and words in done.stderr


def test_a_script_that_trains_nothing(tmp_path):
    done, result = check(tmp_path, "print('hello')", preload="graphdbg")
    assert (done.returncode, result["checked"], len(result["unchecked"])) == (2, [], 10)
    assert "Nothing could be checked" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ignore", "mixing"], "There is no kind 'mixing'. The kinds are untrained,"),
        (["--ignore", "mode:("], "is no regular expression"),
        (["--steps", "0"], "--steps must be 1 or more"),
        (["--json", "no/such/folder.json"], "cannot be written"),
    ],
)
def test_a_bad_flag_is_refused_before_the_script_runs(flags, words, capsys):
    assert main(["check", *flags, __file__]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("", []),
        ("--round", ["the replicas' weights drift apart"]),
        ("--same", ["every rank gets the same batch"]),
    ],
)
def test_ranks_are_compared(tmp_path, flag, expected):
    done, result = check(tmp_path, RANKS, arguments=[flag])
    assert [each["what"] for each in result["findings"]] == expected, done.stderr
    assert "ranks" in result["checked"] and done.stderr.count("graphdbg: ranks") == len(expected)


def test_the_first_of_a_launchers_ranks_sums_up(tmp_path):
    source = """
        import os
        import torch

        rank, meeting = int(os.environ["RANK"]), f"file://{os.path.abspath('meeting')}"
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
        torch.manual_seed(rank)
        body = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        head = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
        for step in range(4):
            optimizer.zero_grad()
            head(body(torch.randn(8, 4))).sum().backward()
            optimizer.step()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    path = script(tmp_path, source)

    def rank(number):
        place = {"RANK": str(number), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        words = ["-m", "graphdbg", "check", path]
        return python(*words, cwd=tmp_path, env=os.environ | place, preload="torch")

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    assert (first.returncode, second.returncode) == (1, 0), first.stderr + second.stderr
    assert "1 finding: ranks." in first.stderr and "finding" not in second.stderr
    assert (first.stderr + second.stderr).count("2 of 4 weights differ among 2 ranks") == 1


def test_the_replicas_of_a_pmap_are_compared(tmp_path):
    source = """
        import functools
        import jax
        import numpy as np

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)

        @functools.partial(jax.pmap, axis_name="devices")
        def step(params, x):
            gradient = jax.grad(lambda params: ((x @ params) ** 2).mean())(params)
            return params - 0.1 * gradient

        step(np.stack([np.random.randn(8, 3)] * 2), np.random.randn(2, 6, 8))
    """
    _, result = check(tmp_path, source, preload="jax")
    assert [(each["kind"], each["line"]) for each in result["findings"]] == [("ranks", 12)]
