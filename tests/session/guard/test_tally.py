"""on_fault="warn": each origin is told once, and the job goes on as it would alone."""

import re

import pytest

import graphdbg
from tests.support import run_python, started


def train(batches, skips):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss = model(torch.tensor([x]).sqrt()).sum()
        loss = loss + torch.tensor(y).log()
        loss.backward()
        if loss.isfinite() or not skips:
            optimizer.step()
    return model.weight


def test_origins_are_told_once_and_summed_up(tmp_path, capsys):
    batches = [(1.0, 1.0), (-1.0, 1.0), (1.0, 1.0), (1.0, 0.0), (2.0, 1.0), (-2.0, 1.0), (1.0, 1.0)]
    with graphdbg.guard(on_fault="warn", dump_root=tmp_path):
        weight = train(batches, skips=True)
    told, summary = capsys.readouterr().err.split("The program went on past 2 origins")
    assert told.count("square root of a negative") == told.count("log of zero") == 1
    assert re.search(r"2 runs \(#2 to #6\): \w+ at test_tally.py:\d+, square root", summary)
    assert "1 run (#4): log" in summary
    assert weight.equal(train(batches, skips=True))
    assert len(graphdbg.open_dump(tmp_path).entries) == 2


def test_a_job_with_spoilt_weights_is_seldom_replayed(capsys):
    from torch import nn

    calls = []
    hook = nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1))
    with hook, graphdbg.guard(on_fault="warn"):
        train([(-1.0, 1.0)] + [(1.0, 1.0)] * 100, skips=False)
    assert len(calls) < 115 and "100 runs (#2 to #101)" in capsys.readouterr().err


def test_on_a_session(engine, capsys):
    x = engine.placeholder(engine.float32)
    y = engine.log(x)
    with graphdbg.guard(started(engine), on_fault="warn") as session:
        assert [session.run(y, {x: each}) for each in (0, 1, 0)] == [
            -float("inf"),
            0,
            -float("inf"),
        ]
    assert "2 runs (#1 to #3): Log" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("launcher", "line"),
    [
        (("-m", "graphdbg", "run", "--guard", "--on-fault", "warn"), ""),
        ((), "import graphdbg; model = graphdbg.guard(model, on_fault='warn')"),
    ],
)
def test_the_sum_comes_at_exit(tmp_path, launcher, line):
    script = f"""
        import numpy, torch
        x = torch.from_numpy(numpy.float32(["nan"]))
        model = torch.nn.Linear(1, 1).requires_grad_(False)
        {line}
        for _ in range(3):
            model(x)
        print("done")
    """
    done = run_python(tmp_path, script, *launcher, preload="torch")
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert done.stderr.count("went on past 1 origin") == 1 and "3 runs" in done.stderr


def test_bad_choices_are_refused():
    with pytest.raises(ValueError, match='"raise" or "warn"'):
        graphdbg.guard(on_fault="log")
    with pytest.raises(ValueError, match="leave out `prompt`"):
        graphdbg.guard(on_fault="warn", prompt=True)
