import ml_dtypes
import numpy as np
import pytest

from tests.support import ask, rows, run_of


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("pt net/add", "[1, 0] -1.5"),
        ("print_tensor net/add:0[-1, ...]", "[0] -1.5"),
        ("pt loss/Log -a", "1 nan of 2; first at [1, 0] = nan"),
        ("pt net/add -r [-inf,0]", "1 of 2 elements (50.00%) in [-inf, 0]"),
        ("pt net/add -r -2,-1", "1 of 2 elements (50.00%) in [-2, -1]"),
        ('pt x -r "[[0, 1], [3, 9]]"', "4 of 4 elements (100.00%) in [0, 1], [3, 9]"),
        ("pt net/add -s", "-1.5 2.5 0.5 2"),
        ("pf x[1]", "[0] 1.0 3.0"),
        ("eval np.sum(`x:0`) - 1", "[] 7.0"),
        ("ev -`net/add:0:DebugIdentity[0]`.T -a", "[0, 0] -2.5 1.5"),
        ("ev `/job:j/replica:0/task:0/cpu:0:x:0`.shape", "(2, 2)"),
    ],
)
def test_output(run, typed, expected):
    assert expected in rows(ask(run, typed))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("pt loss/log", "Did you mean loss/Log:0"),
        ("pt x[5]", "Cannot take [5] of the shape (2, 2)"),
        ("pt x[::0]", "cannot be zero"),
        ("pt x[1", "closing bracket"),
        ("pt x -n 3", "no execution 3"),
        ("pt x -r 3,1", "low first"),
        ("pt", "required: TENSOR"),
        ("pf w", "This run is fed x:0"),
        ("eval x + 1", "in backticks"),
        ("pt x -w /no/such/folder/x", "No such file or directory"),
    ],
)
def test_mistakes(run, typed, message):
    assert message in ask(run, typed)


def test_an_elided_tensor_still_tells_where_the_first_bad_element_is():
    array = np.zeros((300, 200), np.float32)
    array[137, 101] = -np.inf
    run = run_of({"a": array})
    elided, whole = ask(run, "pt a"), ask(run, "pt a -a")
    assert "first at [137, 101] = -inf" in elided and len(elided.splitlines()) < 20
    assert whole.count(" 0.0") == array.size - 1
    assert max(map(len, whole.splitlines())) <= 100


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.zeros((0, 2)), "(no elements)"),
        (np.array([True, True, False]), "1 2 3"),
        (np.array(["损\x1b".encode()], object), r"[0] b'损\x1b'"),
        (np.array([1.5, np.nan], ml_dtypes.bfloat16), "[0] 1.5 nan"),
        (np.float32(1.0000001), "[] 1.0000001"),
        (np.array([1 + 2j]), "[0] (1+2j)"),
    ],
)
def test_any_value_prints_whatever_the_programs_print_options(value, expected):
    with np.printoptions(precision=1, legacy="1.13"):
        assert expected in rows(ask(run_of({"a": value}), "pt a -s"))


@pytest.mark.parametrize("typed", ["pt x[0]", "pf x[0]", "eval `x`[0]"])
def test_writing_a_value(run, tmp_path, typed):
    ask(run, f"{typed} -w {tmp_path}/row")
    assert np.load(tmp_path / "row.npy").tolist() == [3, 1]
