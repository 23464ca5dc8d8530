import pytest

import graphdbg


@pytest.fixture
def stops(mini):
    """stops(value) tells whether a guard raises at log(value)."""
    x = mini.placeholder(mini.float32, [], name="x")
    y = mini.log(x, name="log")
    session = mini.Session()

    def run(value):
        try:
            session.run(y, {x: value})
        except graphdbg.NumericsError:
            return True
        return False

    return run


def test_a_second_guard_replaces_the_first(stops):
    first, second = graphdbg.guard(), graphdbg.guard(ignore=["log"])
    try:
        assert not stops(-1.0)
        first.close()
        third = graphdbg.guard()
        assert stops(-1.0) and not stops(1.0)
        third.close()
        assert not stops(-1.0)
    finally:
        second.close()


def test_a_guard_comes_back_after_a_block_that_had_its_own(stops):
    with graphdbg.guard():
        with graphdbg.guard(ignore=["log"]):
            assert not stops(-1.0)
        assert stops(-1.0)
    assert not stops(-1.0)


def test_the_guard_stays_on_after_exit_at_its_prompt(stops, capsys):
    """IPython catches the SystemExit, and the user goes on."""
    with graphdbg.guard(commands=["exit", "eval 6 * 7007", "exit"]):
        for _ in range(2):
            with pytest.raises(SystemExit):
                stops(-1.0)
    assert "42042" in capsys.readouterr().out


def test_the_guard_warns_once_its_commands_have_run_out(mini, capsys):
    x = mini.placeholder(mini.float32, [], name="x")
    with graphdbg.guard(mini.Session(), commands=[]) as session:
        session.run(mini.log(x), {x: -1.0})
        session.run(mini.sqrt(x), {x: -1.0})
    told = capsys.readouterr().err
    assert "goes on with a warning at each new fault" in told
    assert "square root of a negative number" in told
