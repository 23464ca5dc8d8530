import pytest

from tests.support import ask, console_on, rows


def names(text):
    return [row.split()[-1] for row in rows(text)[2:]]


def test_a_row_has_dtype_shape_and_fault_counts(run):
    listing = rows(ask(run, "lt -f has_inf_or_nan"))
    assert listing[0].startswith("2 tensors pass has_inf_or_nan in run #1")
    assert listing[2].endswith("8B float32 (2, 1) 1 Log loss/Log:0")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-f has_nan_or_inf -fenn .*Log", ["loss/Mean:0"]),
        ("-f has_inf_or_nan -t Log -n loss", ["loss/Log:0"]),
        ("-n Log", []),
        ("-t MatMul|Log -r", ["loss/Log:0", "net/MatMul:0"]),
        ("-t MatMul|Log -s op_type", ["loss/Log:0", "net/MatMul:0"]),
        ("-t Placeholder|Mean -s dump_size", ["loss/Mean:0", "x:0"]),
        ("-t Placeholder|Mean --sort_by tensor_name --reverse", ["x:0", "loss/Mean:0"]),
    ],
)
def test_flags_combine(run, flags, expected):
    assert names(ask(run, f"lt {flags}")) == expected


def test_a_column_head_sorts_and_then_reverses_within_the_same_filter(run):
    console = console_on(run)
    page = console.execute("lt -t MatMul|Log")
    for expected in (["loss/Log:0", "net/MatMul:0"], ["net/MatMul:0", "loss/Log:0"]):
        page = console.follow(next(s.link for s in page.heading[-1] if s.text == "Op type"))
        assert names(page.text()) == expected


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("lt -f has_nan", "Did you mean has_nan_or_inf"),
        ("lt -n (", "not a regular expression"),
        ("lt -fenn a", "needs -f"),
        ("lt -s size", "dump_size"),
        ("lt loss", "takes no 'loss'"),
    ],
)
def test_mistakes(run, typed, message):
    assert message in ask(run, typed)
