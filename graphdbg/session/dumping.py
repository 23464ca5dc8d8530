"""Writes one observer's runs and history to its dump root."""

import math
import os
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

from graphdbg.analysis.nan.diagnosis import harmful_places
from graphdbg.backends.registry import current_rank
from graphdbg.model.errors import DumpError
from graphdbg.model.run import Run
from graphdbg.session.options import Options
from graphdbg.session.watches import Watches
from graphdbg.store.layout import rank_name
from graphdbg.store.writer import DumpWriter
from graphdbg.system.notices import ticking

_MANY_RECORDS = 20_000
_SAVE_SECONDS = 10.0


class Dumper:
    def __init__(
        self, options: Options, watches: Watches, default_root: Callable[[object], Path]
    ) -> None:
        """`default_root` is given an object that lives as long as the folder is needed."""
        self.session = uuid.uuid4().hex[:12]
        self.root_with_runs: Path | None = None
        self._options, self._watches, self._default_root = options, watches, default_root
        self._writer: DumpWriter | None = None
        self._was_fault = False
        self._saved_at = -math.inf

    def write(self, run: Run, fault: bool) -> Path:
        fault = fault or bool(run.error or harmful_places(run))
        is_long = fault or len(run.records) > _MANY_RECORDS
        writer = self._open_writer()
        with ticking(f"Writing run #{run.number}") if is_long else nullcontext():
            path = writer.write(run, fault)
        # Once every run is faulty, saving the history with each would dominate.
        if fault and not self._was_fault:
            self._saved_at = -math.inf
        self.root_with_runs, self._was_fault = writer.root, fault
        return path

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
        if self._writer is None:
            root, rank = self._options.root or self._default_root(self), current_rank()
            root = root if rank is None else root / rank_name(rank)
            self._writer = DumpWriter(root, self._options.max_bytes)
            # A program need not close its session.
            weakref.finalize(self, _save_at_the_end, self._writer, self.session, self._watches)
        return self._writer


def _save_at_the_end(writer: DumpWriter, session: str, watches: Watches) -> None:
    if watches.is_unsaved and writer.root.exists():
        with suppress(DumpError):  # an earlier write has reported it
            writer.write_history(session, watches.history)


def lasting_root(owner: object) -> Path:
    """It must outlive the program, and be the same for the ranks that one launcher started."""
    if current_rank() is not None and os.name == "posix":
        job = f"{os.getppid()}-{os.environ.get('MASTER_PORT', '')}"
        shared = Path(tempfile.gettempdir(), f"graphdbg-guard-{job}")
        shared.mkdir(0o700, exist_ok=True)
        if not shared.is_symlink() and shared.stat().st_uid == os.getuid():
            return shared
    return Path(tempfile.mkdtemp(prefix="graphdbg-guard-"))
