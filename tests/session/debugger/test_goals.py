from functools import partial

import pytest

import graphdbg


@pytest.fixture
def replies(drive, capsys):
    def to(*commands, values=range(1, 30)):
        drive(partial(graphdbg.wrap, commands=commands), values)
        out, err = capsys.readouterr()
        return [*out.split("graphdbg> ")[1:], err]

    return to


@pytest.mark.parametrize(
    ("condition", "said"),
    [
        ("`log` > 2", "`log` > 2 holds in run #8, where log = 2.07944."),
        ("`log:0` > 2 and `x` > 9", "holds in run #10, where log:0 = 2.30259, x = 10."),
        ("np.array([`x`, 0]) > 4", "holds in run #5"),
        ("any(v > 2 for v in [`x`])", "holds in run #3"),
    ],
)
def test_the_program_stops_where_a_condition_holds(replies, condition, said):
    reply = replies(f'run -f "{condition}"')[0]
    assert "filter hit" in reply and said in reply


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ('"log > 2"', "names its tensors in backticks"),
        ('"`log > 2"', "backtick in the condition is not closed"),
        ('"`log` >"', "not a Python expression"),
        ('"`log` > limit"', "uses limit, which is not defined"),
        ("`log`", "Put the whole condition in quotes"),
        ('"`log` > 2" -fenn x', "leave out -fenn"),
        ("spiek", "Did you mean spike?"),
    ],
)
def test_a_bad_condition_is_refused_before_any_run(replies, typed, said):
    refusal, following, _ = replies(f"run -f {typed}", "run")
    assert said in refusal and "run-end: run #1" in following


@pytest.mark.parametrize(
    ("condition", "said"), [("`log` + 2", "not true or false"), ("`log`[3] > 2", "IndexError")]
)
def test_a_condition_that_cannot_be_tried_stops_at_once(replies, condition, said):
    reply = replies(f'run -f "{condition}"')[0]
    assert "run-end: run #1" in reply and said in reply


def test_an_unknown_name_is_waited_for_only_if_asked_twice(replies):
    first, _, ending = replies(*['run -f "`logg` > 2"'] * 2)
    assert "run-end: run #10" in first and "no tensor named 'logg'. Did you mean log" in first
    assert "did not hold in 19 runs. There is no tensor named 'logg'" in ending


def test_a_limit_on_the_runs_holds(replies):
    assert "`log` > 9 did not hold in 3 runs." in replies('run -f "`log` > 9" -t 3')[0]


def test_loss_stands_for_the_one_result_that_is_named_like_it(capsys):
    import tensorflow as tf

    step = tf.function(lambda x: {"train_loss": x * 2, "accuracy": x * 9})
    watched = graphdbg.wrap(step, commands=['run -f "`loss` > 7"'])
    for number in range(1, 9):
        watched(tf.constant(float(number)))
    assert "holds in run #4, where result.train_loss:0 = 8." in capsys.readouterr().out
