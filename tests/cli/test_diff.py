import numpy as np
import pytest

import graphdbg
from graphdbg.cli.main import main
from graphdbg.commands.state.display import Display
from graphdbg.store.writer import DumpWriter
from tests.support import ask, console_on, rows, run_of


@pytest.fixture
def diff(tmp_path, capsys):
    def status_and_output(a, b, *flags):
        folders = [str(DumpWriter(tmp_path).write(run_of(values))) for values in (a, b)]
        return main(["diff", *folders, *flags]), rows("".join(capsys.readouterr()))

    return status_and_output


def test_float32_against_float16_parts_at_the_overflow_and_not_at_rounding(diff):
    full = {"x": np.float32([0.1, 300]), "square": np.float32([0.01, 9e4]), "y": np.float32([1, 2])}
    with np.errstate(over="ignore"):
        half = {name: value.astype(np.float16) for name, value in full.items()}
    status, output = diff(full, half | {"y": np.float16([1, 3]), "cast": 0})
    assert status == 1 and output[0].endswith("first part at square:0")
    assert {"A float32 (2,) [1] = 90000.0", "B float16 (2,) [1] = inf", "1 1 0.5 y:0"} <= set(
        output
    )
    assert output[-1] == "With a value only in B: 1 tensor (cast:0)"


@pytest.mark.parametrize(
    ("a", "b", "flags", "status"),
    [
        ([1.0, np.nan], [1.0, np.nan], [], 0),
        (1.0, 1.001, [], 1),
        (1.0, 1.001, ["--rtol", "0.01"], 0),
        (2**60, 2**60 + 1, [], 1),
        (["a"], ["b"], [], 1),
        ([1], [1, 1], [], 1),
        (1, 1, ["--atol", "-1"], 2),
    ],
)
def test_the_status_is_diffs(diff, a, b, flags, status):
    assert diff({"x": a}, {"x": b}, *flags)[0] == status


def test_nothing_in_common_is_trouble_and_no_agreement(diff):
    status, output = diff({"x": 1}, {"y": 1})
    assert status == 2 and "no tensor in common" in output[0]


def test_at_the_prompt(tmp_path):
    for number in (1, 2, 3):
        DumpWriter(tmp_path).write(run_of({"x": number // 2}, number=number))
    dump = graphdbg.open_dump(tmp_path)
    assert "first part at x:0" in ask(dump.latest, "diff 1 2", dump=dump)
    assert "agree on all 1 tensor" in ask(dump.latest, "diff 2", dump=dump)


def test_the_prompt_says_that_it_is_at_work(tmp_path):
    DumpWriter(tmp_path).write(run_of({"x": 1}))
    dump, said = graphdbg.open_dump(tmp_path), []
    console_on(dump.latest, dump=dump).execute("diff 1", Display(progress=said.append))
    assert said == ["Comparing the two runs"]


def test_of_several_processes_it_takes_the_one_that_why_takes_and_says_so(tmp_path, capsys):
    for root, faulty in (("a", 1), ("b", None)):
        for rank in (0, 1):
            run = run_of({"x": [np.nan if rank == faulty else 1.0]})
            DumpWriter(tmp_path / root / f"rank-{rank}").write(run, rank == faulty)
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    said = capsys.readouterr().err
    assert "A: The fault was in rank 1" in said and "B: This is rank 0" in said
    assert "This is rank 0" in ask(run, f"diff {tmp_path / 'b'}")
