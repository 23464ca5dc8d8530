"""Open the prompt on the next step of a running job."""

import argparse
import json
import mmap
import os
import re
import shlex
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from graphdbg.cli.prompting import add_prompt_arguments, serve
from graphdbg.commands.state.display import Progress
from graphdbg.commands.state.run_source import DumpFolder
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Run
from graphdbg.session.process.handover import MAILBOX, Request
from graphdbg.store import layout
from graphdbg.store.dump import open_dump
from graphdbg.store.writer import explaining_failures
from graphdbg.system import termination
from graphdbg.system.notices import ticking
from graphdbg.temporary import remove_temporary_folders, temporary_folder
from graphdbg.text.page import Page, line
from graphdbg.text.table import Column, table
from graphdbg.ui.plain import show

_POLL_SECONDS = 0.05
_LINK = re.compile(rf"/memfd:{MAILBOX}(\d*) \(deleted\)")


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


class Job(NamedTuple):
    pid: int
    rank: str
    command: str
    mailbox: Path

    @property
    def is_watched(self) -> bool:
        return _rank_in(self.mailbox) is not None

    def send(self, request: Request) -> None:
        # Opened before the test, so that nothing is written to a file that has taken its number.
        with suppress(FileNotFoundError, ProcessLookupError), open(self.mailbox, "a+b", 0) as file:
            if _rank_in(Path(f"/proc/self/fd/{file.fileno()}")) is not None:
                file.write(f"{json.dumps(request)}\n".encode())
                mmap.mmap(file.fileno(), 1)[0] = 1


def _rank_in(link: Path) -> str | None:
    """None unless the descriptor is a mailbox."""
    with suppress(OSError):
        return (found := _LINK.fullmatch(os.readlink(link))) and found[1]
    return None


def job_of(pid: int) -> Job | None:
    """None unless the process is this user's, and runs under graphdbg. It is only looked at."""
    process = Path("/proc", str(pid))
    with suppress(OSError):
        for link in (process / "fd").iterdir():
            if (rank := _rank_in(link)) is not None and process.stat().st_uid == os.geteuid():
                words = os.fsdecode((process / "cmdline").read_bytes()).rstrip("\0").split("\0")
                return Job(pid, rank, shlex.join([Path(words[0]).name, *words[1:]]), link)
    return None


class _AttachedJob(DumpFolder):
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
