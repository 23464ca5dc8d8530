from functools import partial

import pytest

import graphdbg


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({}, [1, 2, 3, 4, 5, 6]),
        ({"every": 4}, [1, 5]),
        ({"runs": range(2, 4)}, [2, 3]),
        ({"runs": range(2, 99), "every": 2}, [2, 4, 6]),
    ],
)
def test_which_runs_are_kept(drive, tmp_path, options, numbers):
    drive(partial(graphdbg.record, dump_root=tmp_path, **options), range(1, 7))
    runs = graphdbg.open_dump(tmp_path).runs
    assert [run.number for run in runs] == [run.tensor("x") for run in runs] == numbers


@pytest.mark.parametrize("options", [{"every": 0}, {"runs": 5}, {"node_name_filter": "("}])
def test_a_bad_argument_is_named(mini, tmp_path, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        graphdbg.record(mini.Session(), tmp_path, **options)


def test_a_root_that_cannot_be_written_costs_one_message(drive, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert drive(partial(graphdbg.record, dump_root=tmp_path / "file" / "d"), [1, 1]) == [0, 0]
    (message,) = capsys.readouterr().err.splitlines()
    assert f"Cannot write to {tmp_path}/file/d" in message and "another folder" in message
