"""Runs a program in a fresh process, without importing its framework again.

A server imports the modules once, and forks for each program. The test starts a small client in
place of Python. The client hands its arguments, environment, folder and streams to the server,
passes signals on, and ends as the program did. All of pytest's workers share the servers.

Only Linux has what this needs. Elsewhere, and with TESTS_FORK=0, programs start as usual.
"""

import atexit
import hashlib
import os
import py_compile
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_KERAS = ["keras", "tensorflow", "tensorflow.compat.v1", "tf_keras"]
BUNDLES = {
    "graphdbg": [],
    "torch": ["torch", "torch._dynamo"],  # the first optimizer imports the latter
    "tensorflow": _KERAS,  # which imports Keras
    "keras": _KERAS,  # on any back end, its first `fit` imports TensorFlow
    "jax": ["jax", "jax.numpy"],
    "onnx": ["onnx"],  # not onnxruntime, whose import starts a thread
}
"""What each name of `preload` imports. Every server also imports graphdbg."""
TIME_LIMITS = [
    "graphdbg.session.guard.announcements._LONG_SECONDS",
    "graphdbg.system.notices._LOG_SECONDS",
]
"""After these, graphdbg says that it is still at work. The tests and the servers lift them."""

_HERE = Path(__file__).parent
_first_environment = dict(os.environ)


def pytest_configure():
    """Later, tests and frameworks set variables that no server should keep."""
    _first_environment.update(os.environ)


def _servers_folder():
    """Made by the first process of a test session. Its servers end when that process does."""
    if "TESTS_SERVERS" not in os.environ:
        folder = tempfile.mkdtemp(prefix="servers-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        # Under this name, the server's frames do not count as the user's code.
        py_compile.compile(_HERE / "server.py", f"{folder}/server.pyc", "<frozen fork server>")
        os.environ.update(TESTS_SERVERS=folder, TESTS_OWNER=str(os.getpid()))
    return os.environ["TESTS_SERVERS"]


_IS_ON = hasattr(os, "pidfd_open") and os.environ.get("TESTS_FORK") != "0"
_FOLDER = _servers_folder() if _IS_ON else None


def interpreter(preload=None, environment=None):
    """The start of a command, in place of `[sys.executable]`.

    `preload` is a name in BUNDLES. Give `environment` if the command will get one of its own. The
    program sees all of that, but the preloaded modules have seen only its KERAS_BACKEND.
    """
    if preload is None or not _IS_ON:
        return [sys.executable]
    backend = (environment or os.environ).get("KERAS_BACKEND", "tensorflow")
    modules = ["graphdbg.cli.main", *BUNDLES[preload]]
    modules += BUNDLES["torch"] if backend == "torch" else []
    address = f"{_FOLDER}/{hashlib.sha256(f'{backend}{modules}'.encode()).hexdigest()[:8]}"
    with socket.socket(socket.AF_UNIX) as listener:
        if _bind(listener, address):
            _start_server(listener, modules, {**_first_environment, "KERAS_BACKEND": backend})
    return [sys.executable, "-I", "-S", str(_HERE / "client.py"), address]


def _bind(listener, address):
    """False if the server is there already."""
    try:
        listener.bind(address)
    except OSError:
        if not os.path.exists(address):
            raise
        return False
    listener.listen()
    return True


_servers = []  # held, since Python warns of a child that is dropped while it runs


def _start_server(listener, modules, variables):
    arguments = [str(listener.fileno()), os.environ["TESTS_OWNER"], ",".join(TIME_LIMITS), *modules]
    server = subprocess.Popen(
        [sys.executable, f"{_FOLDER}/server.pyc", *arguments],
        env={**variables, "TMPDIR": _FOLDER},
        cwd=_FOLDER,
        pass_fds=[listener.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    _servers.append(server)
