"""Keras 3 on PyTorch. The cases are in keras_cases.py, and share one process."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support import ROOT, python

CASES = Path(__file__).with_name("keras_cases.py")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    scratch = str(tmp_path_factory.mktemp("keras"))
    environment = {**os.environ, "KERAS_BACKEND": "torch", "TMPDIR": scratch}
    environment["PYTHONPATH"] = str(ROOT)
    module = "tests.backends.torch.integrations.keras_cases"
    done = python("-m", module, cwd=scratch, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_each_case(outcomes):
    """As one test, since each worker of a parallel run would start the process anew."""
    assert list(outcomes) == re.findall(r"^def (case_\w+)", CASES.read_text(), re.MULTILINE)
    failures = [f"{name}\n{failure}" for name, failure in outcomes.items() if failure]
    assert not failures, "\n".join(failures)
