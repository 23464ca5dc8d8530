"""A diagnosis with its causes worked out, and the search for it in a dump."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from graphdbg.analysis.nan.causes import Cause, cause_of
from graphdbg.analysis.nan.diagnosis import Diagnosis, Origin
from graphdbg.analysis.nan.facts import Facts, Operand, facts_of
from graphdbg.analysis.nan.walk import Earlier
from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Node, node_of
from graphdbg.model.history import History
from graphdbg.model.run import Run
from graphdbg.store.dump import Dump

_MOST_RUNS_SEARCHED = 200
MOST_ORIGINS = 20


class Finding:
    """One origin and its cause."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.facts: Facts = facts_of(origin)
        self.cause: Cause = cause_of(self.facts)

    @property
    def extent(self) -> str:
        """How many elements went bad, and where."""
        shape, facts = self.origin.record.shape, self.facts
        if not shape:
            return ""
        where = f", first at [{', '.join(map(str, facts.index))}]" if facts.index else ""
        return f"{facts.count:,} of {math.prod(shape):,} elements{where}"

    @property
    def sentence(self) -> str:
        return ": ".join(filter(None, [self.cause.text, self.extent]))

    def producer(self, operand: Operand) -> Node | None:
        return self.origin.run.graph.nodes.get(node_of(operand.name))

    def as_json(self) -> dict[str, Any]:
        origin = self.origin
        place = {
            "node": origin.node.name,
            "op_type": origin.node.op_type,
            **_location(origin.node),
            "run": origin.run.number,
            "iteration": origin.record.iteration,
        }
        return {
            "origin": None if origin.is_unexplained else place,
            "cause": self.sentence,
            "inputs": [self._operand_json(each) for each in self.facts.operands],
            "path": [record.node_name for _, record in origin.path],
            "remedy": self.cause.remedy,
        }

    def _operand_json(self, operand: Operand) -> dict[str, Any]:
        record = operand.record
        value = operand.value if math.isfinite(operand.value) else str(operand.value)
        return {
            "tensor": operand.name,
            "dtype": record and record.dtype,
            "shape": record and record.shape,
            "index": operand.index,
            "value": None if operand.index is None else value,
            **_location(self.producer(operand)),
        }


def _location(node: Node | None) -> dict[str, Any]:
    frame = node and node.location
    return {"file": frame.file if frame else None, "line": frame.line if frame else None}


@dataclass
class Report:
    diagnosis: Diagnosis
    history: History | None = None

    @cached_property
    def findings(self) -> list[Finding]:
        return [Finding(origin) for origin in self.diagnosis.origins[:MOST_ORIGINS]]

    def as_json(self) -> dict[str, Any]:
        diagnosis = self.diagnosis
        nothing: dict[str, Any] = {
            "origin": None,
            "cause": None,
            "inputs": [],
            "path": [],
            "remedy": None,
        }
        first, *others = [finding.as_json() for finding in self.findings] or [nothing]
        return {
            "run": diagnosis.run.number,
            "step": diagnosis.run.step,
            "micro_batch": diagnosis.run.micro_batch and list(diagnosis.run.micro_batch),
            "symptom": diagnosis.symptom and diagnosis.symptom.tensor_name,
            **first,
            "other_origins": others,
            "harmless": list(dict.fromkeys(record.tensor_name for record in diagnosis.harmless)),
            "notes": list(diagnosis.run.notes),
        }


def writers_in(open_dump: Callable[[], Dump]) -> Earlier:
    """Looks for a variable's writer among the runs that the same program made before."""

    def earlier(run: Run, variable: str) -> Run | None:
        try:
            before = [entry for entry in open_dump().entries if entry.number < run.number]
        except DumpError:
            return None
        for entry in reversed(before[-_MOST_RUNS_SEARCHED:]):
            try:
                candidate = entry.read()
            except DumpError:
                continue
            if candidate.session == run.session and variable in candidate.writes:
                return candidate
        return None

    return earlier


def first_faulty_run(dump: Dump) -> Run | None:
    """Where the dump's last unbroken stretch of faulty runs begins, if it has one."""
    found = None
    for entry in reversed(dump.entries):
        if entry.fault and (found is None or entry.number < found.number):
            found = entry
        elif found:
            break
    return found.read() if found else None
