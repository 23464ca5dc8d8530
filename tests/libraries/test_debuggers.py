"""`--pdb` with the debuggers that PYTHONBREAKPOINT can name."""

import pytest

from tests.support import Terminal, script
from tests.ui.test_python_debugger import SCRIPT


@pytest.fixture
def opened(tmp_path):
    def opened(debugger):
        pytest.importorskip(debugger)
        arguments = ["-m", "graphdbg", "run", "--guard", "--pdb", script(tmp_path, SCRIPT)]
        return Terminal(*arguments, PYTHONBREAKPOINT=f"{debugger}.set_trace", HOME=str(tmp_path))

    return opened


def wait_for(terminal, *texts):
    terminal.wait_until(lambda: all(each in terminal.text for each in texts), texts)


def test_ipdb(opened):
    with opened("ipdb") as terminal:
        wait_for(terminal, "--> 4 logs = tf.log(", "ipdb>")
        terminal.press("p sub\r")
        wait_for(terminal, "array([-0.25")
        terminal.press("n\r")
        wait_for(terminal, "cannot step")
        terminal.press("c\r")
        assert terminal.exit_status() == 1 and b"NumericsError" in terminal.raw


def test_pudb(opened, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "pudb").mkdir()
    (tmp_path / "pudb/pudb.cfg").write_text("[pudb]\nseen_welcome = z\n")
    with opened("pudb") as terminal:
        wait_for(terminal, "logs = tf.log(", "sub: ndarray")
        terminal.press("c")
        assert terminal.exit_status() == 1 and b"NumericsError" in terminal.raw
