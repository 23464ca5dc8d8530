"""A pytest plugin that skips the tests whose framework is not installed, and says so.

A test declares nothing. It is skipped if it fails for want of one of `OPTIONAL`: as its file is
imported, in a fixture, in its body, or in a process that it started.
"""

import re
import traceback
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

FRAMEWORKS = {
    "tensorflow": "TensorFlow",
    "torch": "PyTorch",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "tensorboard": "TensorBoard",
}
LIBRARIES = [
    "accelerate",
    "expecttest",
    "flax",
    "google",
    "huggingface_hub",
    "ipykernel",
    "jupyter_client",
    "keras",
    "lightning",
    "onnx",
    "onnxscript",
    "optax",
    "peft",
    "tf_keras",
    "transformers",
]
OPTIONAL = [*FRAMEWORKS, *LIBRARIES]
"""The modules that the extra `all` brings."""
ABSENT = [name for name in OPTIONAL if find_spec(name) is None]
INSTALL = 'pip install -e ".[test,all]"'

_PACKAGE = Path(__file__).parents[1] / "graphdbg"
_NOT_INSTALLED = " is not installed"
# Python's own complaint, and graphdbg's advice to install an extra.
_COMPLAINT = re.compile(r"""No module named '(\w+)|pip install "\.\[(\w+)\]\"""")
_outputs_of_children = []


def note_output(text):
    """Takes what a child process wrote. If the test fails, that may tell why."""
    _outputs_of_children.append(text)


def _is_imported_by_the_core(trace):
    """Whether a traceback ends in an import that the core made, itself or through an adapter."""
    for file in map(Path, reversed(re.findall(r'File "([^"<]+)", line', trace))):
        if file.parent.name == "importlib":
            continue
        if not file.is_relative_to(_PACKAGE):
            break
        if file.relative_to(_PACKAGE).parts[0] not in ("backends", "compat"):
            return True
    return False


def wanted_in(text, absent=ABSENT):
    """The absent module that a traceback or an output complains of, if any.

    The core must work with no framework, so an import of its own is a failure and is not excused.
    """
    for found in reversed(list(_COMPLAINT.finditer(text))):
        module, extra = found.groups()
        if (module or extra) in absent:
            if module and _is_imported_by_the_core(text[: found.start()]):
                return None
            return module or extra
    return None


def _excuse(error, outputs=()):
    """The absent module for want of which a test has failed, if any."""
    texts = ["".join(traceback.format_exception(error)), *outputs]
    if name := next(filter(None, map(wanted_in, texts)), None):
        # A fixture of a whole module raises this same error for each later test.
        error.add_note(f"No module named '{name}'")
    return name


def _skip(report, name):
    report.outcome = "skipped"
    report.longrepr = (report.fspath, 1, f"Skipped: {name}{_NOT_INSTALLED}")


def pytest_addoption(parser):
    parser.addoption(
        "--require-frameworks",
        action="store_true",
        help="fail if a framework is not installed, instead of skipping its tests",
    )


def pytest_configure(config):
    if ABSENT and config.getoption("require_frameworks"):
        raise pytest.UsageError(f"Not installed: {', '.join(ABSENT)}. Run: {INSTALL}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.failed and ABSENT:
        error = report.call.excinfo.value
        if name := _excuse(error.__cause__ or error):
            _skip(report, name)
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    _outputs_of_children.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    name = None
    if ABSENT and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        said = [text for _, kind, text in item._report_sections if kind == "stderr"]
        if name := _excuse(call.excinfo.value, [*_outputs_of_children, *said]):
            call.excinfo = None  # or pytest would take a tenth of a second to lay out the failure
    report = yield
    if name:
        _skip(report, name)
    return report


def pytest_unconfigure(config):
    """Writes here, and not in the summary, to come after pytest's own last line."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None or not terminal.stats or hasattr(config, "workerinput"):
        return
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ").partition("\n")[0]
        for report in terminal.stats.get("skipped", ())
    )
    for reason, count in reasons.items():
        if not reason.endswith(_NOT_INSTALLED):
            terminal.write_line(f"Skipped {count}: {reason}", yellow=True)
    if ABSENT:
        terminal.write_line(_left_out(reasons), yellow=True)


def _left_out(reasons):
    names = [title for name, title in FRAMEWORKS.items() if name in ABSENT]
    if len(names) < len(FRAMEWORKS):  # with no framework at all, the libraries go without saying
        names += [name for name in LIBRARIES if name + _NOT_INSTALLED in reasons]
    return f"Left out, as not installed: {', '.join(names or ABSENT)}. To test all: {INSTALL}"
