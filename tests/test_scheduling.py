import re

from tests.support import ROOT, python, script

CASES = """
    import os

    import pytest

    @pytest.fixture(scope="module")
    def shared():
        pass

    @pytest.mark.parametrize("text", ["a@b", "c"])
    def test_passes(shared, text):
        pass

    @pytest.mark.twice
    def test_in_both():
        pass

    def test_needs_a_framework():
        if "FRAMEWORK" not in os.environ:
            pytest.skip()
"""


def test_a_second_run_takes_what_the_first_skipped(tmp_path, monkeypatch):
    def passed(*flags):
        flags += ("-v", "-p", "tests.scheduling", f"--passed-before={tmp_path}/passed.txt")
        done = python("-m", "pytest", *flags, tmp_path, cwd=ROOT, preload="graphdbg")
        lines = [each for each in done.stdout.splitlines() if "PASSED" in each]
        return sorted(re.search(r"::(\w+)", each)[1] for each in lines)

    script(tmp_path, CASES, "test_cases.py")
    assert passed("-n", "1", "--dist=loadgroup") == ["test_in_both", "test_passes", "test_passes"]
    monkeypatch.setenv("FRAMEWORK", "")
    assert passed() == ["test_in_both", "test_needs_a_framework"]
