import pytest

import graphdbg
from tests.support import python, shell


def test_open_prints_each_command_and_reports_a_failed_one(mini, tmp_path):
    graphdbg.record(mini.Session(), tmp_path).run(mini.constant(2.5, name="c"))
    done = shell("open", tmp_path, "-c", "pt c", "-c", "pt nothing", preload="graphdbg")
    assert (done.returncode, done.stdout) == (1, "c:0  float32 ()\n[]  2.5\n")
    assert "no tensor named 'nothing'" in done.stderr
    assert "[]  2.5" in shell("open", tmp_path, typed="pt c\n", preload="graphdbg").stdout


def test_a_missing_dump_gets_a_message(tmp_path):
    done = shell("open", tmp_path / "absent", preload="graphdbg")
    assert done.returncode == 2 and "does not exist" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.twice
def test_the_import_loads_no_framework_and_no_toolkit():
    loaded = python("-c", "import sys, graphdbg; print(*sys.modules)").stdout.split()
    heavy = {"tensorflow", "torch", "onnx", "onnxruntime", "tensorboard", "urwid", "prompt_toolkit"}
    assert "graphdbg" in loaded and not heavy & set(loaded)
