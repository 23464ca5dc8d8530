"""Writes one observer's runs and history to its dump root, which it chooses if none is given."""

import math
import os
import platform
import tempfile
import time
import uuid
import weakref
from contextlib import nullcontext, suppress
from pathlib import Path

from graphdbg.analysis.nan.diagnosis import harmful_places
from graphdbg.backends.registry import current_rank
from graphdbg.model.errors import DumpError
from graphdbg.model.run import Run
from graphdbg.session.options import Options
from graphdbg.session.watches import Watches
from graphdbg.store import layout
from graphdbg.store.writer import DumpWriter, explaining_failures
from graphdbg.system.notices import notify, ticking
from graphdbg.temporary import temporary_folder

_MANY_RECORDS = 20_000
_SAVE_SECONDS = 10.0
_LAUNCH_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")
_THIS_MACHINE = ("", "localhost", "127.0.0.1", "::1")


class Dumper:
    """Makes no folder until it has something to write."""

    def __init__(self, options: Options, watches: Watches) -> None:
        self.session = uuid.uuid4().hex[:12]
        self.root_with_runs: Path | None = None
        self._options, self._watches = options, watches
        self._writer: DumpWriter | None = None
        self._was_fault = False
        self._saved_at = -math.inf

    def write(self, run: Run, fault: bool) -> Path:
        fault = fault or bool(run.error or harmful_places(run))
        is_long = fault or len(run.records) > _MANY_RECORDS
        with ticking(f"Writing run #{run.number}") if is_long else nullcontext():
            path = self._write(run, fault)
        # Once every run is faulty, saving the history with each would dominate.
        if fault and not self._was_fault:
            self._saved_at = -math.inf
        self.root_with_runs, self._was_fault = path.parent, fault
        return path

    def _write(self, run: Run, fault: bool) -> Path:
        options = self._options
        try:
            return self._open_writer().write(run, fault)
        except DumpError as error:
            if options.root or not options.guard or self.root_with_runs:
                raise
            problem = error
        writer = self._use(_among_temporary_files(options))
        notify(f"{problem} This dump goes to {writer.root}; copy it before that folder is wiped.")
        return writer.write(run, fault)

    def save_history(self, only_if_due: bool) -> None:
        watches = self._watches
        # Scalar results alone are no reason to start a dump.
        is_kept = self.root_with_runs or (self._options.root and watches.patterns)
        if not (is_kept and watches.is_unsaved):
            return
        if not only_if_due or time.monotonic() > self._saved_at + _SAVE_SECONDS:
            watches.is_unsaved, self._saved_at = False, time.monotonic()
            self._open_writer().write_history(self.session, watches.history)

    def _open_writer(self) -> DumpWriter:
        """Not before it is needed: the process may join its distributed job after `wrap`."""
        options = self._options
        if self._writer is not None:
            return self._writer
        if options.root:
            return self._use(options.root)
        return self._use(_in_working_folder(options) if options.guard else temporary_folder(self))

    def _use(self, root: Path) -> DumpWriter:
        options = self._options
        if (rank := current_rank()) is not None:
            root /= layout.rank_name(rank)
        elif options.is_child:
            root /= layout.process_name(os.getpid())
        writer = self._writer = DumpWriter(root, options.max_bytes, options.job.started)
        # A program need not close its session.
        weakref.finalize(self, _save_at_the_end, writer, self.session, self._watches, os.getpid())
        return writer


def _save_at_the_end(writer: DumpWriter, session: str, watches: Watches, pid: int) -> None:
    if watches.is_unsaved and pid == os.getpid() and writer.root.exists():
        with suppress(DumpError):  # an earlier write has reported it
            writer.write_history(session, watches.history)


def _in_working_folder(options: Options) -> Path:
    """A guard's dump must outlive the job, and clusters wipe their temporary folders."""
    folder = Path(options.job.working_folder, layout.DEFAULT_FOLDER)
    with explaining_failures(folder):
        folder.mkdir(exist_ok=True)
        with suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
            file.write("*\n")
    return folder / _job_folder(options)


def _among_temporary_files(options: Options) -> Path:
    """The same for all of a job's processes, unless another user has taken that name."""
    with suppress(OSError):
        shared = Path(tempfile.gettempdir(), f"graphdbg-{_job_folder(options)}")
        shared.mkdir(0o700, exist_ok=True)
        is_ours = os.name != "posix" or shared.stat().st_uid == os.getuid()
        if is_ours and not shared.is_symlink():
            return shared
    return Path(tempfile.mkdtemp(prefix="graphdbg-"))


def _job_folder(options: Options) -> str:
    """One name for all of a job's processes. Ranks work it out from the launcher's variables."""
    if options.is_child or current_rank() is None:
        return options.job.name
    launch = [os.environ.get(name, "") for name in _LAUNCH_VARIABLES]
    if launch[0] in _THIS_MACHINE:
        launch.append(platform.node())
    if not launch[1]:
        launch.append(str(os.getppid()))
    return f"ranks-{layout.digest_of(repr(launch).encode())[:8]}"
