"""Puts an excerpt into words, as a program and its inputs."""

import builtins
import io
import keyword
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from textwrap import fill, indent, wrap

import numpy as np

from graphdbg.backends.shared.names import UniqueNames
from graphdbg.model.graph import Frame, Kind
from graphdbg.model.run import TensorRecord
from graphdbg.model.values import Array, dtype_named
from graphdbg.repro.calls import Call, Writer, comment, literal
from graphdbg.repro.cutting import Cut
from graphdbg.repro.excerpts import Excerpt, Pass, Sought, operation_of

SCRIPT, INPUTS = "repro.py", "inputs.npz"
_MOST_IN_THE_TEXT = 16
_WIDTH = 100
_OWN_NAMES = (
    "allow_pickle backward custom data error file forward gradient inner jax jnp np onnxruntime "
    "optimizer output parameter results session slopes start state sys tape tf torch"
)
_WORD = re.compile("[A-Z]{2,9}(?![a-z])|[A-Za-z][a-z0-9]{0,15}")
_KINDS = {Kind.FEED: "fed data", Kind.VARIABLE: "a variable", Kind.CONSTANT: "a constant"}
# The docstring comes first, since a comment in the first two lines could name the file's encoding.
_PROGRAM = '''\
"""Exits with status 1 while the fault is there, and with 0 once it is mended."""

{story}
import sys{pathlib}

import numpy as np
{imports}

{inputs}

{body}

print("{label}:", *results)
is_sound = all({test} for x in results)
print("The fault is gone." if is_sound else "Found {sought}.")
sys.exit(0 if is_sound else 1)
'''
_GRADIENT = "def gradient(upstream):  # the hand-written one\n{indented}\n    return {label}\n\n"
_CATCH = """\
try:
{}
except Exception as error:
    print("Found an error:", type(error).__name__, error)
    sys.exit(1)"""


def _place_of(*frames: Frame | None) -> str:
    """Without the folders, which are nobody else's business."""
    return ", in ".join(f"{PurePath(x.file).name}:{x.line}" for x in dict.fromkeys(frames) if x)


class Program:
    def __init__(self, excerpt: Excerpt, cut: Cut, writer: Writer, story: Sequence[str]) -> None:
        """`story` tells the fault, in comments at the top."""
        self.excerpt, self.cut, self.writer = excerpt, cut, writer
        self._nodes = excerpt.run.graph.nodes
        unique = UniqueNames([*keyword.kwlist, *vars(builtins), *_OWN_NAMES.split()])
        self._names = {x: unique.take(self._name(x)) for x in (*excerpt.inputs, *excerpt.operands)}
        self.inventory: list[str] = []  # a line for each input
        self.quoted: dict[str, None] = {}  # the lines whose source text it holds
        self.files: dict[str, bytes] = {}
        if writer.model and excerpt.operands:
            calls = map(self._call, excerpt.operands)
            self.files = writer.model(calls, self._names, excerpt.result)
        inputs, is_a_zero = "\n".join(self._inputs()), excerpt.sought is Sought.ZERO
        label, learnt = self._names[excerpt.result], self._listed(excerpt.differentiated)
        told = (x for each in story for x in wrap(each, _WIDTH - 2, subsequent_indent="  "))
        self.files[SCRIPT] = _PROGRAM.format(
            story="\n".join(map(comment, told)), imports=writer.imports, inputs=inputs,
            pathlib="\nfrom pathlib import Path" if self.files else "",
            body=self._body(label, learnt), label=f"gradient of {learnt}" if learnt else label,
            test=writer.tests + (".all(x != 0)" if is_a_zero else ".isfinite(x).all()"),
            sought=Sought.ZERO if is_a_zero else Sought.NOT_FINITE,
        ).encode()  # fmt: skip

    def _name(self, record: TensorRecord) -> str:
        node = self._nodes[record.node_name]
        if record not in self.excerpt.operands and (node.is_unnamed or node.kind is Kind.OP):
            return "upstream" if record == self.excerpt.upstream else "x"
        name = node.op_type if record in self.excerpt.operands else re.split("[/.]", node.name)[-1]
        return "_".join(_WORD.findall(name)[-3:]).lower() or "x"

    def _part(self, record: TensorRecord) -> str:
        def along(places: list[int], size: int) -> str:
            if len(places) == places[-1] + 1 - places[0] > 1:
                return ":" if len(places) == size else f"{places[0]}:{places[-1] + 1}"
            return str(places if places[1:] else places[0])

        if self.cut.shape(record) == record.shape:
            return record.node_name
        parts = map(along, self.cut.places(record), record.shape or ())
        return f"{record.node_name}[{', '.join(parts)}]"

    def _remark(self, record: TensorRecord, part: str = "") -> str:
        node, is_the_origin = self._nodes[record.node_name], record == self.excerpt.origin
        place = _place_of(node.location, node.library_location) if is_the_origin or not part else ""
        text = f"{part} {place}".strip() or node.name
        return comment(f"{text}  <- the origin" if is_the_origin else text)

    def _call(self, record: TensorRecord) -> Call:
        operation = operation_of(self.excerpt.run, record)
        return Call(self.writer, operation, self._names.__getitem__, self.cut.shape)

    def _listed(self, records: Iterable[TensorRecord], form: str = "{}") -> str:
        return ", ".join(form.format(self._names[each]) for each in records)

    def _tensor(self, numbers: str, record: TensorRecord, is_learnt: bool) -> str:
        more = ", requires_grad=True" if is_learnt else ""
        return self.writer.tensor.format(numbers, dtype_named(record.dtype).name, more)

    def _inputs(self) -> Iterator[str]:
        setting, cases = self.writer.setting
        used = {y for x in self._names for y in (x.dtype, self._nodes[x.node_name].device[:4])}
        if used.intersection(cases.split()):
            yield setting
        excerpt, stored = self.excerpt, dict[str, Array]()
        for record in excerpt.inputs:
            name, value, part = self._names[record], self.cut.value(record), self._part(record)
            if not 0 < value.size <= _MOST_IN_THE_TEXT or value.dtype.kind == "c":
                if not stored:
                    yield f'data = np.load(Path(__file__).with_name("{INPUTS}"))'
                stored[name] = value
            numbers = f'data["{name}"]' if name in stored else literal(value)
            made = f"{name} = {self._tensor(numbers, record, record in excerpt.differentiated)}"
            made = fill(made, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
            about = "the gradient that came back" if record == excerpt.upstream else part
            yield f"{made}  {self._remark(record, about)}"
            kind = _KINDS.get(self._nodes[record.node_name].kind, "computed in the run")
            what = f"{value.size:,} of {record.size:,} values, {part}, {kind}"
            self.inventory.append(f"{name}: {what}; in {INPUTS if name in stored else SCRIPT}")
        if stored:
            np.savez(file := io.BytesIO(), **stored)  # type: ignore[arg-type]
            self.files[INPUTS] = file.getvalue()

    def _ops(self, records: Iterable[TensorRecord]) -> str:
        lines, before = [], None
        for record in records:
            node = self._nodes[record.node_name]
            frame = node.library_location or node.location
            if frame and frame != before and (source := self.excerpt.run.graph.source_line(frame)):
                self.quoted[_place_of(frame)] = None
                lines.append(comment(f"{_place_of(frame)}  {source[:_WIDTH]}"))
            *first, last = self._call(record).text().split("\n")
            lines += [*first, f"{self._names[record]} = {last}  {self._remark(record)}"]
            before = frame
        return "\n".join(lines)

    def _body(self, label: str, learnt: str) -> str:
        excerpt, writer, upstream = self.excerpt, self.writer, self.excerpt.upstream
        aside = [x for x in excerpt.operands if x not in excerpt.behind_result and not writer.model]
        head, ops = "", self._ops(x for x in excerpt.operands if x not in aside)

        def filled(template: str) -> str:
            return template.format(
                ops=ops, indented=indent(ops, "    "), commented=indent(ops, "#   "), label=label,
                learnt=learnt, grads=learnt.replace(",", ".grad,") + ".grad",
                feeds=self._listed(excerpt.inputs, '"{0}": {0}'),
                upstream=self._names[upstream] if upstream else writer.ones.format(label),
            )  # fmt: skip

        if excerpt.shown_by is Pass.SECOND_DERIVATIVE:
            ops, label = filled(writer.slope), "output"
        elif excerpt.shown_by is Pass.HAND_WRITTEN:
            zeros = f"np.zeros({self.cut.shape(excerpt.result)})"
            head = f"{filled(_GRADIENT)}start = {self._tensor(zeros, excerpt.result, True)}\n"
            ops, label, learnt = writer.custom, "output", "start"
        forward = writer.forward if ops else "results = [{label}]"
        body = head + filled(writer.backward if learnt else forward)
        if excerpt.sought is Sought.ERROR:
            body = _CATCH.format(indent(body, "    "))
        if aside:
            shown = f'print("{self._listed(aside)}:", {self._listed(aside)})'
            body = f"{self._ops(aside)}\n{shown}  # the ops from here on are left out\n\n{body}"
        return body
