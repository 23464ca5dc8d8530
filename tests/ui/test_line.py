import pytest

from tests.support import Terminal

DEMO = ("-m", "graphdbg", "demo", "--ui", "line")


def test_completion_colour_and_saved_history(private_home):
    with Terminal(*DEMO, lines=60, preload="graphdbg") as terminal:
        terminal.expect()
        terminal.press("run -f has_i\t")
        terminal.expect(typed="run -f has_inf_or_nan")
        terminal.enter("", "tensors pass")
        terminal.enter("pt d_loss/Neg", "nan of 1")
        assert b"\x1b[1;7;31mnan" in terminal.raw
        terminal.press("exit\r")
        assert terminal.exit_status() == 0
    assert (private_home / "XDG_STATE_HOME/graphdbg/history").stat().st_mode & 0o077 == 0
    with Terminal(*DEMO, preload="graphdbg") as terminal:
        terminal.expect()
        terminal.press("\x1b[A\x1b[A")
        terminal.expect(typed="pt d_loss/Neg")


@pytest.mark.parametrize(("key", "status"), [("\x03", 130), ("\x04", 0)])
def test_ctrl_c_ends_the_program_and_ctrl_d_lets_it_go_on(key, status):
    with Terminal(*DEMO) as terminal:
        terminal.expect()
        terminal.press(key)
        assert terminal.exit_status() == status
        assert ("d_loss = nan" in terminal.text) == (status == 0)


def test_a_dumb_terminal_gets_no_escape_codes():
    with Terminal("-m", "graphdbg", "demo", TERM="dumb", preload="graphdbg") as terminal:
        terminal.expect()
        terminal.enter("run")
        terminal.press("exit\r")
        assert terminal.exit_status() == 0
        assert b"tensors in run #1" in terminal.raw and b"\x1b" not in terminal.raw
