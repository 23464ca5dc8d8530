import importlib
import sys

import pytest

from graphdbg.backends.shared.imports import when_imported


def test_several_may_wait_for_one_module(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for _ in range(2):
        when_imported("awaited", lambda: seen.append(sys.modules["awaited"].value))
    importlib.import_module("awaited")
    assert seen == [1, 1] and sys.modules.pop("awaited")


def test_a_failed_action_is_said_and_the_import_goes_on(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    when_imported("awaited", lambda: 1 / 0)
    with pytest.warns(RuntimeWarning, match="awaited may go unchecked .*division by zero"):
        assert importlib.import_module("awaited").value == 1
    del sys.modules["awaited"]
