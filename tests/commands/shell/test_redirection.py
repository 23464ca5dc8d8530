import pytest

from graphdbg.commands.shell.redirection import split_redirection
from tests.support import ask


@pytest.mark.parametrize("typed", ["lt > f", "lt >f", "lt> f", "lt>f", "lt > 'f'"])
def test_every_spelling(typed):
    command, file = split_redirection(typed)
    assert (command.strip(), file) == ("lt", "f")


@pytest.mark.parametrize(
    "typed",
    [
        'ev "`a` > b"',
        "ev `a` > 0",
        "ev `a`>`b`",
        "ev (`a` > x).sum()",
        "lp -e >5ms",
        "lp -e >=5",
        "pt 'a>b'",
    ],
)
def test_what_is_no_redirection(typed):
    assert split_redirection(typed) == (typed, None)


def test_the_output_is_written_and_shown(run, tmp_path):
    path = tmp_path / "my out.txt"
    shown = ask(run, f'eval "`x` > 2" > "{path}"')
    assert path.read_text() == ask(run, 'eval "`x` > 2"') and shown.startswith(path.read_text())


def test_a_failed_command_leaves_the_file_alone(run, tmp_path):
    (tmp_path / "out").write_text("mine")
    assert "no tensor" in ask(run, f"pt nothing > {tmp_path}/out")
    assert (tmp_path / "out").read_text() == "mine"
