"""Makes the process fail for a fault that was found too late to be raised."""

import atexit
import ctypes
import os
import sys


def fail_at_exit() -> None:
    """For use while the program still runs."""
    atexit.unregister(set_failure_status)
    atexit.register(set_failure_status)


def set_failure_status() -> None:
    """For use in an exit handler, where Python offers no way to change the status."""
    if sys.platform == "win32":
        sys.stdout.flush()
        os._exit(1)
    # The C library calls this once Python has run its other handlers and closed its files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
