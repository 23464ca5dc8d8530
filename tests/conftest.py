import atexit
import gc
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from graphdbg.session.debugger.observer import Debugger
from graphdbg.session.process import exits

pytest_plugins = ["tests.frameworks", "tests.forking", "tests.scheduling"]

# With a worker on each core, idle threads that spin would only take time from the other worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
# A background job starts with these ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTSTP, signal.SIG_DFL)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the frameworks makes millions of objects, which the collector would go over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def heap_stays_small():
    """Hides what a file's tests have imported or cached, as `small_heap` does at the start."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def small_heap():
    """Hides the imported frameworks from the collector and from graphdbg's searches of the heap.

    They are millions of objects, and each guard with no target would take seconds to pass them.
    """
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "get_freeze_count", lambda: 0)
        yield


@pytest.fixture(scope="session", autouse=True)
def quiet_exit():
    """Each debugger that a test has left in the midst of a search would say so at exit."""
    yield
    gc.unfreeze()
    for each in gc.get_objects():
        if type(each) is Debugger:
            atexit.unregister(each.close)
    atexit.unregister(exits._close_all)
    atexit.unregister(exits._set_status)


@pytest.fixture(autouse=True)
def prompt_collection():
    """To free a dataset's iterator can take TensorFlow as long as the iterator has lived."""
    started = time.monotonic()
    yield
    if time.monotonic() - started > 0.5:
        gc.collect()


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Keeps history, settings and dumps out of the real home and out of the checkout."""
    # Not `mktemp`, which lists all the folders before it to find a number.
    home = Path(tempfile.mkdtemp(prefix="home", dir=tmp_path_factory.getbasetemp()))
    (home / "work").mkdir()
    monkeypatch.chdir(home / "work")
    for variable in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "TMPDIR"):
        (home / variable).mkdir()
        monkeypatch.setenv(variable, str(home / variable))
    monkeypatch.setattr(tempfile, "tempdir", str(home / "TMPDIR"))
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("NO_COLOR", raising=False)
    return home


@pytest.fixture
def mini():
    import graphdbg.mini

    with graphdbg.mini.Graph().as_default():
        yield graphdbg.mini


@pytest.fixture
def tf():
    import tensorflow.compat.v1 as tensorflow

    with tensorflow.Graph().as_default():
        yield tensorflow


@pytest.fixture(params=["mini", pytest.param("tf", id="tensorflow")])
def engine(request):
    """Each engine with TensorFlow 1's interface, in a fresh graph."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["v1", "v2"])
def control_flow(request, tf):
    (tf.disable_control_flow_v2 if request.param == "v1" else tf.enable_control_flow_v2)()
    yield request.param
    tf.enable_control_flow_v2()
