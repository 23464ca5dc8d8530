"""Asks this process for a step, as `graphdbg attach` would from another."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from graphdbg.cli.attach import job_of
from graphdbg.session.process.handover import Request

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="attach needs Linux")


class Asked(Request):
    @property
    def problem(self):
        """Empty if the step was handed over, and None while the job has not answered."""
        return None if self.ticket.exists() else Path(self.folder, "kept").read_text()


@contextmanager
def asking(times=1):
    request = Asked(tempfile.mkdtemp(), 1, times)
    request.ticket.touch()
    Path(request.folder, "kept").hardlink_to(request.ticket)
    job_of(os.getpid()).send(request)
    try:
        yield request
    finally:
        if request.problem is None:
            request.ticket.write_text("It was never answered.")
            request.ticket.unlink()
