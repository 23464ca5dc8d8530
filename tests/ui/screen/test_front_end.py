"""The real thing, in a pseudo-terminal."""

import os
import re
import signal
import sys
import termios

import pytest

from tests.support import Terminal, script

ENTER_SCREEN, LEAVE_SCREEN = b"\x1b[?1049h", b"\x1b[?1049l"
PROGRAM = """
    import os, sys, threading, graphdbg, graphdbg.mini as tf
    y = tf.log(tf.constant([1.0, -1.0]), name="y")
    session = graphdbg.wrap(tf.Session())
    print("before", os.getpid(), flush=True)
    if "thread" in sys.argv:
        worker = threading.Thread(target=session.run, args=[y])
        worker.start()
        worker.join()
    else:
        session.run(y)
    print("after")
"""


@pytest.fixture(params=["main", "thread"])
def program(request, tmp_path):
    return script(tmp_path, PROGRAM), request.param


def is_restored(terminal):
    flags = termios.tcgetattr(terminal.child.child_fd)
    is_cooked = flags[3] & termios.ICANON and flags[3] & termios.ECHO
    has_keys = (flags[6][termios.VINTR], flags[6][termios.VSUSP]) == (b"\x03", b"\x1a")
    return (
        is_cooked
        and has_keys
        and terminal.raw.rfind(LEAVE_SCREEN) > terminal.raw.rfind(ENTER_SCREEN)
    )


def test_the_whole_hunt_at_80_by_24():
    with Terminal("-m", "graphdbg", "demo", columns=80, lines=24) as terminal:
        terminal.expect("run -f has_inf_or_nan")
        terminal.enter("r -f has_inf_or_nan", "filter hit")
        terminal.enter("pt d_loss/Log:0 -a", "nan of 64")
        terminal.enter("ni d_loss/Log:0", "Discrim/add_2:0")
        terminal.enter("pt Discrim/add_2", "Discrim/add_2:0  float32 (64, 1)")
        terminal.enter("ni -t Discrim/add_2", "        score = tf.matmul(hidden, w3) + b3")
        terminal.press("exit\r")
        assert terminal.exit_status() == 0
        on_main_screen = re.sub(rb"\x1b\[\?1049h.*?\x1b\[\?1049l", b"", terminal.raw, flags=re.S)
        assert b"step 50: d_loss" in on_main_screen


@pytest.mark.parametrize("ending", ["ctrl-c", "sigterm", "ctrl-d"])
def test_the_terminal_is_restored_and_the_dump_removed(program, private_home, ending):
    with Terminal(*program) as terminal:
        terminal.expect("run-start")
        terminal.enter("run", "run-end")
        if ending == "sigterm":
            terminal.child.kill(signal.SIGTERM)
        else:
            terminal.press("\x03" if ending == "ctrl-c" else "\x04")
        terminal.wait_until(lambda: is_restored(terminal))
        expected = {"ctrl-c": -signal.SIGINT, "sigterm": -signal.SIGTERM, "ctrl-d": 0}
        assert terminal.exit_status() == expected[ending]
    assert not os.listdir(private_home / "TMPDIR")


def test_suspend_resume_and_resize(program):
    patient = (
        "import graphdbg.ui.screen.device as d; d._ASKING_SECONDS = d._PATIENCE_SECONDS = 300\n"
    )
    program[0].write_text(patient + program[0].read_text())
    with Terminal("--norc", program="bash", PS1="shell$ ") as terminal:
        terminal.wait_until(lambda: terminal.typed == "shell$ ")
        # As over a slow link, the replies to the screen's first queries come after the Ctrl-Z.
        replies = []
        terminal.screen.write_process_input = replies.append
        terminal.press(f"{sys.executable} {program[0]} {program[1]}\r")
        terminal.expect("run-start")
        terminal.press("\x1a")
        terminal.wait_until(lambda: "\x1b[0n" in replies)
        terminal.screen.write_process_input = terminal.child.send
        terminal.press("".join(replies))
        terminal.wait_until(lambda: b"Stopped" in terminal.raw and terminal.typed == "shell$ ")
        assert terminal.raw.rfind(LEAVE_SCREEN) > terminal.raw.rfind(ENTER_SCREEN)
        terminal.screen.reset()
        terminal.press("fg\r")
        terminal.expect("run-start")
        terminal.screen.resize(20, 70)
        terminal.child.setwinsize(20, 70)
        terminal.wait_until(lambda: terminal.screen.display[-3].endswith("mouse on "))


def test_what_is_printed_during_a_stop_lands_in_the_scrollback(tmp_path):
    with Terminal(script(tmp_path, PROGRAM)) as terminal:
        terminal.expect("run-start")
        terminal.enter("eval print(6 * 7 * 1000)", "None")
        terminal.press("\x04")
        assert terminal.exit_status() == 0
        assert b"42000" in terminal.raw.rpartition(LEAVE_SCREEN)[2]


def test_a_nan_stands_out_without_colour_and_a_click_follows_a_link(tmp_path):
    with Terminal(script(tmp_path, PROGRAM), NO_COLOR="1") as terminal:
        terminal.expect("run-start")
        terminal.enter("run", "run-end")
        row = next(k for k, text in enumerate(terminal.screen.display) if k and " y:0" in text)
        column = terminal.screen.display[row].index("y:0")
        terminal.press(f"\x1b[<0;{column + 1};{row + 1}M\x1b[<0;{column + 1};{row + 1}m")
        terminal.expect("pt y:0")
        cells = [cell for row in terminal.screen.buffer.values() for cell in row.values()]
        assert {cell.fg for cell in cells} == {cell.bg for cell in cells} == {"default"}
        row = next(k for k, text in enumerate(terminal.screen.display) if "[0] " in text)
        assert terminal.screen.buffer[row][terminal.screen.display[row].index("nan")].reverse


def test_a_failure_of_the_ui_restores_the_terminal_and_spares_the_program(tmp_path):
    sabotage = "import graphdbg.ui.screen.window as w; w.Window._footer = lambda self: 1 / 0\n"
    path = script(tmp_path, PROGRAM)
    path.write_text(sabotage + path.read_text())
    with Terminal(path) as terminal:
        assert terminal.exit_status() == 0
        tail = terminal.raw.rpartition(LEAVE_SCREEN)[2]
        assert b"The prompt failed" in tail and b"after" in tail
