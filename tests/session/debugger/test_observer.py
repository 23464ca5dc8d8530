import os
import re
import signal
import threading
from functools import partial

import pytest

import graphdbg
from tests.support import python, script


@pytest.fixture
def stops(drive, capsys):
    def titles(commands, values):
        drive(partial(graphdbg.wrap, commands=commands), values)
        return re.findall(r"--- (.*?: run #\d+)", capsys.readouterr().out)

    return titles


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["run", "r"], ["run-end: run #1", "run-end: run #2"]),
        (["run -t 3"], ["run-end: run #3"]),
        (["run -n"], ["run-start: run #2"]),
        (["run -n -t 2"], ["run-start: run #3"]),
        (["run -f has_inf_or_nan"], ["filter hit: run #4"]),
        (["run -f has_inf_or_nan -t 2"], ["run-end: run #2"]),
        (["run -f has_inf_or_nan -t 9"], ["filter hit: run #4"]),
        (["run -f has_inf_or_nan -fenn log"], []),
        (["run -f has_inf_or_nan --op_type_filter Placeholder"], []),
        (
            ["run -f has_inf_or_nan --node_name_filter l --tensor_dtype_filter f"],
            ["filter hit: run #4"],
        ),
        (["run -t 0", "run -f nope", "lt", "run -n -f has_inf_or_nan"], []),
    ],
)
def test_where_it_stops(stops, commands, expected):
    assert stops(commands, [3, 2, 1, 0, 5]) == ["run-start: run #1", *expected]


def test_when_commands_run_out_the_program_goes_on_after_one_notice(drive, capsys):
    assert drive(partial(graphdbg.wrap, commands=["pf x"]), [1, 1]) == [0, 0]
    captured = capsys.readouterr()
    assert "[]  1.0" in captured.out
    assert captured.err == "graphdbg: No more commands; the program goes on undebugged.\n"


def test_it_says_so_when_the_program_ends_with_no_hit(drive, capsys):
    drive(partial(graphdbg.wrap, commands=["run -f has_inf_or_nan"]), [1, 2])
    assert "No tensor passed has_inf_or_nan in 2 runs" in capsys.readouterr().err


def test_a_filter_that_raises_stops_at_the_prompt_and_spares_the_program(drive, capsys):
    def around(session):
        session = graphdbg.wrap(session, commands=["run -f broken"])
        session.add_tensor_filter("broken", lambda datum, value: 1 / 0)
        return session

    assert drive(around, [1, 1]) == [0, 0]
    assert "The filter raised on x:0: ZeroDivisionError" in capsys.readouterr().out


def test_ctrl_c_during_a_search_stops_at_the_prompt(stops):
    def values():
        yield from (1, 2)
        os.kill(os.getpid(), signal.SIGINT)
        yield from (3, 4)

    handler = signal.getsignal(signal.SIGINT)
    assert stops(["run -f has_inf_or_nan"], values())[1:] == ["run-end: run #3"]
    assert signal.getsignal(signal.SIGINT) is handler


def test_exit_ends_the_program(drive):
    with pytest.raises(SystemExit, match="1"):
        drive(partial(graphdbg.wrap, commands=["exit"]), [1])


def test_a_session_that_is_used_only_on_another_thread_is_debugged(mini, capsys):
    session, y = graphdbg.wrap(mini.Session(), commands=["run"]), mini.constant(1.0)
    thread = threading.Thread(target=session.run, args=[y])
    thread.start()
    thread.join()
    assert "run-end: run #1" in capsys.readouterr().out


@pytest.mark.parametrize("ending", ["pass", "raise KeyboardInterrupt", "1 / 0"])
def test_the_temporary_dump_is_there_while_needed_and_gone_on_exit(tmp_path, private_home, ending):
    program = f"""
        import glob, os, graphdbg, graphdbg.mini as tf
        session = graphdbg.wrap(tf.Session())
        session.run(tf.constant(1.0))
        print("shards:", len(glob.glob(os.environ["TMPDIR"] + "/*/run_*/*.safetensors")))
        {ending}
    """
    assert (
        "shards: 1" in python(script(tmp_path, program), typed="run\n", preload="graphdbg").stdout
    )
    assert not os.listdir(private_home / "TMPDIR")
