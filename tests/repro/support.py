"""Makes a dump, has `graphdbg repro` write its program, and tries fixes in that."""

import contextlib
import io
import runpy
import tempfile
from pathlib import Path

import numpy as np

import graphdbg
from graphdbg.cli.main import main
from graphdbg.model.graph import Kind
from graphdbg.model.values import dtype_named, widened
from graphdbg.repro.calls import MISFITS, Call
from graphdbg.repro.excerpts import operation_of


def dump_of(target, *arguments, raises=graphdbg.NumericsError):
    root = Path(tempfile.mkdtemp()) / "dump"
    guarded = graphdbg.guard(target, dump_root=root)
    with contextlib.suppress(raises):
        (guarded if callable(target) else guarded.run)(*arguments)
    return root


class Repro:
    def __init__(self, dump, *options, status=0):
        self.folder = Path(tempfile.mkdtemp())
        with contextlib.redirect_stdout(io.StringIO()) as said:
            ended = main(["repro", str(dump), "-o", str(self.folder), *options])
        self.said = said.getvalue()
        assert ended == status, self.said
        self.text = (self.folder / "repro.py").read_text("utf-8")
        self.code = "\n".join(line.partition("#")[0] for line in self.text.splitlines())
        assert self.text.count("\n") <= 60

    def status(self, old="", new=""):
        """With one edit."""
        assert old in self.code, self.text
        path = self.folder / "edited.py"
        path.write_text(self.code.replace(old, new))
        try:
            runpy.run_path(str(path))
        except SystemExit as end:
            return end.code

    def is_mended_by(self, old, new):
        return (self.status(), self.status(old, new)) == (1, 0)

    @property
    def files(self):
        return sorted(each.name for each in self.folder.iterdir() if each.name != "edited.py")


def repro_of(target, *arguments, **options):
    return Repro(dump_of(target, *arguments, **options))


def untried_ops(writer, run):
    """Checks that each op's call gives the value that the run has. Gives the table's other ops."""
    tried, names = set(), {"np": np}
    exec(writer.imports, names)

    def is_used(record):  # some kernels have further outputs, which no public call gives
        return record.output_slot < 2 or "svd" in record.node_name.lower()

    for record in run.with_values():
        operation = operation_of(run, record)

        def name_of(given):
            names["value"] = widened(np.array(run.value(given)))
            tensor = writer.tensor.format("value", dtype_named(given.dtype).name, "")
            exec(f"x{given.order} = {tensor}", names)
            return f"x{given.order}"

        if operation.node.kind is not Kind.OP or (record.output_slot and not is_used(record)):
            continue
        try:
            call = Call(writer, operation, name_of).text()
        except MISFITS:
            continue
        found = eval(call, names)
        np.testing.assert_allclose(found, run.value(record), 1e-4, 1e-5, err_msg=call, strict=True)
        tried |= {writer.name_of(operation.node.op_type), f"@{operation.op}"}
    return {each.split(":")[0] for _, ops in writer.rows for each in ops.split()} - tried
