import importlib
import sys

from graphdbg.backends.shared.imports import when_imported


def test_several_may_wait_for_one_module(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for _ in range(2):
        when_imported("awaited", lambda: seen.append(sys.modules["awaited"].value))
    importlib.import_module("awaited")
    assert seen == [1, 1] and sys.modules.pop("awaited")
