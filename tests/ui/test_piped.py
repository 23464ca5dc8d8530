import io
import signal
import sys

import pytest

from graphdbg.ui.piped import piped_commands


@pytest.fixture
def piped(monkeypatch):
    def pipe(data, locale="utf-8"):
        stream = io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)), locale, newline="\n")
        monkeypatch.setattr(sys, "stdin", stream)
        return piped_commands()

    return pipe


@pytest.mark.parametrize("locale", ["utf-8", "ascii", "cp1252"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_names_in_any_script(piped, encoding, locale):
    # In UTF-16, the bytes of these two characters include a line feed and a NUL.
    commands = ["pt 损失", "pt café", "ni 上一"]
    assert list(piped("\r\n".join(commands).encode(encoding), locale)) == commands


def test_the_locales_own_encoding(piped):
    assert list(piped("pt café\n".encode("cp1252"), "cp1252")) == ["pt café"]


def test_a_line_that_cannot_be_read_is_skipped_and_the_encoding_named(piped, capsys):
    assert list(piped("pt café\nlt\n".encode("latin-1"))) == ["lt"]
    assert r"`pt caf\xe9` is not valid utf-8, and is skipped" in capsys.readouterr().err


def test_utf_16_that_is_cut_short(piped, capsys):
    assert list(piped("lt\npt x".encode("utf-16")[:-1])) == ["lt"]
    assert "not valid utf-16" in capsys.readouterr().err


def test_the_program_shares_the_input(piped):
    commands = piped(b"ours\nlt\nours too\npt x\n")
    lines = [sys.stdin.readline(), next(commands), sys.stdin.readline(), next(commands)]
    assert lines == ["ours\n", "lt", "ours too\n", "pt x"]


def test_a_ctrl_c_while_it_waits_does_not_end_the_commands(piped, monkeypatch):
    commands = piped(b"lt\n")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys.stdin, "readline", lambda: signal.raise_signal(signal.SIGINT))
        next(commands)
    assert list(commands) == ["lt"]
