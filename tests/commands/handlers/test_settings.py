import sys
from types import SimpleNamespace

import pytest

import graphdbg
from graphdbg.commands.state.settings import Settings
from tests.support import ask, console_on


def test_a_setting_lasts_and_takes_effect(run):
    ask(run, "config set graph_recursion_depth 2")
    ask(run, "cfg set mouse_mode no")
    assert "graph_recursion_depth: 2\nmouse_mode: False" in ask(run, "config show")
    assert "(to depth 2)" in ask(run, "li -r loss/Mean")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("config set mouse maybe", "Did you mean mouse_mode"),
        ("config set mouse_mode maybe", "neither on nor off"),
        ("config set graph_recursion_depth -1", "whole number"),
        ("config set", "config set KEY VALUE"),
        ("invoke_stepper", "inject TENSOR"),
    ],
)
def test_mistakes(run, typed, message):
    assert message in ask(run, typed)


@pytest.mark.parametrize("content", [b"{cut", b"[]", b'{"mouse_mode": 3}', b"\xff"])
def test_a_damaged_file_is_reported_and_kept(run, private_home, content):
    path = private_home / "XDG_CONFIG_HOME/graphdbg/settings.json"
    path.parent.mkdir()
    path.write_bytes(content)
    assert f"{path} cannot be used" in console_on(run).first_page().text()
    assert "mouse_mode: False" in ask(run, "config set mouse_mode off")
    assert path.with_name("settings.json.damaged").read_bytes() == content


def test_a_home_that_cannot_be_written(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "file"))
    text = ask(run, "config set mouse_mode off")
    assert "mouse_mode: False" in text and "only until the program ends" in text


def test_version(run):
    assert f"graphdbg {graphdbg.__version__}" in ask(run, "ver")


def test_version_names_the_frameworks_that_the_program_has_imported(mini, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", SimpleNamespace(__version__="9.9"))
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    graphdbg.wrap(mini.Session(), commands=["version"]).run(mini.constant(1.0))
    shown = capsys.readouterr().out
    assert "ONNX Runtime 9.9" in shown and "PyTorch" not in shown


def test_a_file_as_people_write_it(tmp_path):
    path = tmp_path / "settings.json"
    path.write_text(
        '{ // mine\n"graph_recursion_depth": "7", /* a\nb */ "url": "a//b,}",\n'
        '# off\n"mouse_mode": "false",\n}'
    )
    settings = Settings(path)
    assert settings.problem is None
    assert (settings["graph_recursion_depth"], settings["mouse_mode"]) == (7, False)
    settings.set("mouse_mode", "on")
    assert '"a//b,}"' in path.read_text()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('"graph_recursion_depth": "deep"', "line 3: graph_recursion_depth must be a whole number"),
        ("mouse_mode: true", "line 3: Expecting property name"),
    ],
)
def test_a_mistake_in_the_file_is_named_by_its_line(tmp_path, entry, message):
    (tmp_path / "settings.json").write_text(f"{{ /* a\nb */\n{entry}\n}}")
    assert message in Settings(tmp_path / "settings.json").problem
