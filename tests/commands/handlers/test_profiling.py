import numpy as np
import pytest

import graphdbg
from graphdbg.model.run import Timing
from tests.support import ask, console_on, next_line, rows


@pytest.fixture
def timed(run):
    run.timings = [
        Timing("net/MatMul", "MatMul", "cpu", 0, 1500, 2000),
        Timing("loss/Log", "Log", "cpu", 2000, 10, 50),
        Timing("loss/Log", "Log", "cpu", 2050, 20, 30),
    ]
    return run


@pytest.mark.parametrize(
    ("flags", "starts"),
    [
        ("", [0, 2000, 2050]),
        ("-s exec_time", [2050, 2000, 0]),
        ("-s op_time -r", [0, 2050, 2000]),
        ("-e >1ms", [0]),
        ("-e >=50 -t Log", [2000]),
        ("-o (10,1.5ms]", [0, 2050]),
        ("-o [10us,20us) -n loss", [2000]),
        ("-f .*conftest --min_lineno 13", [2000, 2050]),
        ("--max_lineno 13", [0]),
        ("-d gpu", []),
    ],
)
def test_selecting_and_sorting(timed, flags, starts):
    assert [row.split()[0] for row in rows(ask(timed, f"lp {flags}"))[2:]] == [
        f"{s}us" for s in starts
    ]


def test_totals_and_units(timed):
    assert "total op time 1.530ms, total exec time 2.080ms" in ask(timed, "lp --time_unit ms")


def test_cost_per_line(timed):
    lines = rows(ask(timed, "ps conftest.py --cost_type op_time"))
    assert "########## 1500us 1(1) 12 score = mini.matmul(x, w) + 0.5" in lines
    assert "# 30us 1(2) 14 loss = mini.reduce_mean(mini.log(score))" in lines
    assert "2000us" not in ask(timed, "ps conftest.py -t Log")
    console = console_on(timed)
    link = next(
        s.link for line in console.execute("ps conftest.py") for s in line if s.text == "1(2)"
    )
    assert "2 executions" in console.follow(link).text()


def test_a_real_profile_finds_the_costly_line(engine, tmp_path, capsys):
    x = engine.placeholder(engine.float32, [600, 600])
    line = next_line()
    product = engine.matmul(x, x, name="costly")
    total = engine.reduce_max(product)
    session = graphdbg.wrap(engine.Session(), dump_root=tmp_path, commands=["run -p"])
    assert session.run(total, {x: np.ones((600, 600))}) == 600
    assert f"MatMul costly test_profiling.py:{line}(" in " ".join(rows(capsys.readouterr().out))
    run = graphdbg.open_dump(tmp_path).latest
    assert next(timing for timing in run.timings if timing.node == "costly").op_time > 0


def test_without_a_profile(run):
    assert "run -p" in ask(run, "lp")
