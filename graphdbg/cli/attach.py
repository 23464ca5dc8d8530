"""Open the prompt on the next step of a running job."""

import argparse
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from graphdbg.cli.prompting import add_prompt_arguments, serve
from graphdbg.commands.state.display import Progress
from graphdbg.commands.state.run_source import RunningJob
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Run
from graphdbg.store import layout
from graphdbg.store.dump import open_dump
from graphdbg.store.writer import explaining_failures
from graphdbg.system import termination
from graphdbg.system.mailbox import Job, Request, job_of
from graphdbg.system.notices import ticking
from graphdbg.temporary import remove_temporary_folders, temporary_folder
from graphdbg.text.page import Page, line
from graphdbg.text.table import Column, table
from graphdbg.ui.plain import show

_POLL_SECONDS = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", metavar="PID", type=int, nargs="?", help="by default, list the jobs")
    add_prompt_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise GraphdbgError("attach needs Linux. Elsewhere, `record` keeps a job's steps.")
    if arguments.pid is None:
        if arguments.commands is not None:
            raise GraphdbgError("-c needs a job's PID. `graphdbg attach` alone lists them.")
        show(_listing())
        return 0
    if (job := job_of(arguments.pid)) is None:
        raise GraphdbgError(
            f"There is no process {arguments.pid} of yours that runs under graphdbg. `graphdbg "
            "attach` alone lists those; under a launcher, each rank or child is a job."
        )
    # The folder goes while signals are still heard, since at a hang-up SIGHUP may come late.
    with termination.before_ending(), ExitStack() as leaving:
        leaving.callback(remove_temporary_folders)
        source = _AttachedJob(job, leaving)
        with ticking("Asking the job") as progress:
            first = source.fetch(1, progress)
        return serve(Stop(Reason.ATTACHED, first), source, arguments)


def _listing() -> Page:
    found = map(job_of, sorted(int(name) for name in os.listdir("/proc") if name.isdecimal()))
    jobs = [[str(each.pid), each.rank, each.command] for each in found if each]
    columns = [Column("PID", True), Column("Rank", True), Column("Command")]
    heading, rows = table(columns, len(jobs), jobs.__getitem__)
    return Page(rows, [heading if jobs else line("No job of yours runs under graphdbg here.")])


class _AttachedJob(RunningJob):
    """The steps go to a folder of this process's, so they can be read after the job has ended."""

    def __init__(self, job: Job, leaving: ExitStack) -> None:
        self._job, self._serial, self._folder = job, 0, temporary_folder(self)
        leaving.callback(os.close, descriptor := os.open(self._folder, os.O_RDONLY))
        self._way_in = f"/proc/{os.getpid()}/fd/{descriptor}"
        if not Path(f"/proc/{job.pid}/root{self._way_in}").exists() and job.is_watched:
            raise GraphdbgError(f"Job {job.pid} is in a container. Attach from inside it.")

    def fetch(self, times: int, progress: Progress) -> Run:
        self._serial += 1
        job, request = self._job, Request(self._way_in, self._serial, times)
        earlier = layout.run_folders(request.dump_root)
        with explaining_failures(self._folder), ExitStack() as waiting:
            request.ticket.write_text(" " * 1000)  # room for a problem, should the disk fill up
            waiting.callback(request.ticket.unlink, missing_ok=True)
            ticket = waiting.enter_context(request.ticket.open(encoding="utf-8"))
            job.send(request)
            while job.is_watched and request.ticket.exists():
                progress(f"Waiting for a step of job {job.pid}")
                time.sleep(_POLL_SECONDS)
            if problem := ticket.read().strip():
                raise GraphdbgError(f"The job goes on, but could not hand over its step: {problem}")
        if layout.run_folders(request.dump_root) == earlier:
            raise GraphdbgError(f"Job {job.pid} has ended, or is watched no more.")
        self._dump = open_dump(request.dump_root.resolve())
        return self._dump.latest
