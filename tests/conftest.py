import atexit
import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from graphdbg.session.debugger.observer import Debugger
from graphdbg.session.process import exits

pytest_plugins = ["tests.frameworks", "tests.forking", "tests.savings", "tests.scheduling"]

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


@pytest.fixture(scope="session", autouse=True)
def no_hurry():
    """What graphdbg says or gives up only when work takes long must not depend on the machine."""
    from tests.forking import TIME_LIMITS

    with pytest.MonkeyPatch.context() as patch:
        for name in [*TIME_LIMITS, "graphdbg.ui.screen.view._SCAN_SECONDS"]:
            patch.setattr(name, 3600)
        yield


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """A debugger that an earlier test has left in the midst of a search still takes the signal."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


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
