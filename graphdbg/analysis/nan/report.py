"""A diagnosis with its causes worked out."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from graphdbg.analysis.nan.because.links import BecauseLink
from graphdbg.analysis.nan.causes.facts import OpInput
from graphdbg.analysis.nan.causes.failure import FailedOp, failed_op
from graphdbg.analysis.nan.diagnosis import Diagnosis
from graphdbg.analysis.nan.finding import Finding
from graphdbg.analysis.spikes.explanation import SpikeReport
from graphdbg.model.graph import Node, node_of
from graphdbg.model.history import History
from graphdbg.model.run import Run, names_a_fault

MOST_ORIGINS = 20


@dataclass
class Report:
    diagnosis: Diagnosis
    history: History = field(default_factory=History)

    @cached_property
    def findings(self) -> list[Finding]:
        symptoms = self.diagnosis.symptoms
        return [
            Finding(x, symptoms[x.path[-1][1].order].harm, self.history)
            for x in self.diagnosis.origins[:MOST_ORIGINS]
        ]

    @cached_property
    def failed(self) -> FailedOp | None:
        return failed_op(self.diagnosis.run)

    @cached_property
    def spike(self) -> SpikeReport | None:
        """The report on a spike. None if the run has a NaN or an error, which matters more."""
        run = self.diagnosis.run
        is_explained = self.diagnosis.symptom or run.error
        return SpikeReport(run, run.spike) if run.spike and not is_explained else None

    @property
    def is_about_values(self) -> bool:
        """Of a run that raised: whether its values, and not its shapes or types, are the cause."""
        error = self.diagnosis.run.error
        has_a_cause = bool(self.findings or (self.failed and self.failed.cause))
        return has_a_cause or bool(error and names_a_fault(error.message))

    def as_json(self) -> dict[str, Any]:
        diagnosis, run = self.diagnosis, self.diagnosis.run
        first, *others = list(map(_finding_json, self.findings)) or [self._without_a_nan()]
        return {
            "run": run.number,
            "step": run.step,
            "micro_batch": run.micro_batch and list(run.micro_batch),
            "symptom": diagnosis.symptom and diagnosis.symptom.record.tensor_name,
            "error": run.error and run.error._asdict(),
            **first,
            "other_origins": others,
            "harmless": list(dict.fromkeys(record.tensor_name for record in diagnosis.harmless)),
            "notes": [*run.notes, *diagnosis.doubts],
            **({"spike": self.spike.as_json()} if self.spike else {}),
        }

    def _without_a_nan(self) -> dict[str, Any]:
        run, failed = self.diagnosis.run, self.failed
        cause = failed and failed.cause
        return {
            "origin": _place_json(failed.node, run, 0) if failed and failed.is_to_blame else None,
            "cause": cause.text if cause else run.error and run.error.message,
            "because": [_link_json(run, each) for each in failed.links] if failed else [],
            "inputs": [_operand_json(run, each) for each in failed.operands] if failed else [],
            "path": [],
            "remedy": cause and cause.remedy,
        }


def _finding_json(finding: Finding) -> dict[str, Any]:
    origin = finding.origin
    place = _place_json(origin.node, origin.run, origin.record.iteration)
    return {
        "origin": None if origin.is_unreproduced else place,
        "cause": finding.sentence,
        "because": [_link_json(origin.run, each) for each in finding.links],
        "inputs": [_operand_json(origin.run, each) for each in finding.facts.operands],
        "path": [record.node_name for _, record in origin.path],
        "remedy": finding.cause.remedy,
    }


def _place_json(node: Node, run: Run, iteration: int) -> dict[str, Any]:
    inner = node.library_location
    return {
        **_node_json(node),
        "library": inner and {"file": inner.file, "line": inner.line, "function": inner.function},
        "run": run.number,
        "iteration": iteration,
    }


def _link_json(run: Run, link: BecauseLink) -> dict[str, Any]:
    node = run.graph.nodes[link.record.node_name]
    return {**_node_json(node), "what": f"{node.name} {link.what}"}


def _node_json(node: Node) -> dict[str, Any]:
    return {"node": node.name, "op_type": node.op_type, **_location(node)}


def _operand_json(run: Run, operand: OpInput) -> dict[str, Any]:
    record = operand.record
    value = operand.value if math.isfinite(operand.value) else str(operand.value)
    return {
        "tensor": operand.name,
        "dtype": record and record.dtype,
        "shape": record and record.shape,
        "index": operand.index,
        "value": None if operand.index is None else value,
        **_location(run.graph.nodes.get(node_of(operand.name))),
    }


def _location(node: Node | None) -> dict[str, Any]:
    frame = node and node.location
    return {"file": frame.file if frame else None, "line": frame.line if frame else None}
