"""Counts the faults of a job that goes on, so that each origin is told once."""

import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from graphdbg.analysis.nan.finding import Finding
from graphdbg.analysis.nan.report import Report
from graphdbg.model.graph import Kind
from graphdbg.system.notices import notify
from graphdbg.text.words import counted


@dataclass
class _Entry:
    title: str
    first: int
    last: int
    count: int = 1


class Tally:
    def __init__(self) -> None:
        self.root: Path | None = None
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._is_told = True
        self._spoilt_runs = 0
        """Faulty runs in a row whose variables were bad from the start."""

    def add(self, report: Report) -> bool:
        """Returns whether it has an origin that is new."""
        number, is_new = report.diagnosis.run.number, False
        with self._lock:
            follows_a_fault = any(each.last == number - 1 for each in self._entries.values())
            findings = report.findings
            # Such as a cache of keys and values, which that fault has spoilt.
            fresh = [x for x in findings if x.origin.node.kind is not Kind.CONSTANT]
            for finding in (fresh or findings) if follows_a_fault else findings:
                key, title = finding.key, title_of(finding)
                is_new |= key not in self._entries
                self._count(key, title, number)
            is_spoilt = all(each.origin.node.kind is Kind.VARIABLE for each in findings)
            self._spoilt_runs = self._spoilt_runs + 1 if is_spoilt else 0
        return is_new

    def add_unexamined(self, number: int) -> bool:
        """Once the weights are spoilt every run is faulty, and few are worth a replay."""
        with self._lock:
            last = self._entries[Kind.VARIABLE].last if self._spoilt_runs else None
            if last != number - 1 or self._spoilt_runs.bit_count() == 1:
                return False
            self._spoilt_runs += 1
            self._count(Kind.VARIABLE, "", number)
        return True

    def add_unexplained(self, names: str, number: int) -> bool:
        with self._lock:
            is_new = names not in self._entries
            self._count(names, f"{names}, for a cause not found", number)
        return is_new

    def add_spike(self, tag: str, number: int) -> bool:
        """Returns whether it is the first of that number's."""
        with self._lock:
            is_new = ("spike", tag) not in self._entries
            self._count(("spike", tag), f"a spike of {tag}", number)
        return is_new

    def _count(self, key: Hashable, title: str, number: int) -> None:
        entry = self._entries.setdefault(key, _Entry(title, number, number))
        entry.count += entry.last != number
        entry.last, self._is_told = number, False

    def sum_up(self) -> None:
        if self._is_told or self._process != os.getpid():
            return
        self._is_told = True
        lines = [f"The program went on past {counted(len(self._entries), 'origin')} of faults:"]
        for entry in self._entries.values():
            runs = f"#{entry.first} to #{entry.last}" if entry.count > 1 else f"#{entry.first}"
            lines.append(f"  {counted(entry.count, 'run')} ({runs}): {entry.title}")
        if self.root:
            lines.append(f"The first run of each is in {self.root}.")
        notify("\n".join(lines))


def title_of(finding: Finding) -> str:
    node = finding.origin.node
    where = f" at {Path(node.location.file).name}:{node.location.line}" if node.location else ""
    return f"{node.name}{where}, {finding.cause.text}"
