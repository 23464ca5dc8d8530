"""Writes one op as a call, from a framework's table of templates.

This is where a dump is kept from becoming code. Only templates name functions, and they are ours.
What a dump gives goes through `literal` or `comment`.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdbg.analysis.elements import Operation, value_if_kept
from graphdbg.model.attributes import LITERAL
from graphdbg.model.graph import MODULE, REPEATS, Kind, node_of
from graphdbg.model.ops import Flow, Shape, Trait
from graphdbg.model.run import TensorRecord
from graphdbg.model.values import dtype_named, is_numeric, widened

_FIELD = re.compile(r"\{([^=}]+)(?:=([^}]*))?\}")
_NOT_FINITE = {"nan": "np.nan", "inf": "np.inf", "-inf": "-np.inf"}
_TORCH_DTYPE = re.compile(r"torch\.(bool|(b?float|u?int|complex)[0-9]+)")
_OPEN_END = 2**31 - 1
MISFITS = (LookupError, TypeError, ValueError, AttributeError, MemoryError)
"""What comes of an op that no template fits. A dump's attributes and shapes may be anything."""
Row = tuple[str | Callable[["Call"], str], str]
"""A template, or a function that gives one; and the ops that it serves. The first to fit is taken.

`@cast` is any op with that meaning, and `*` any op at all. The fields of a template are:
`NAME`       the op's name, or in `Mul:multiply` the word after it
`{0}`        the argument at that place; `{#0}` its value, and `{*}` all arguments
`{dim}`      an attribute; `{**}` all of them as keywords, each after a comma
`{@axes}`    a setting of the op's meaning
`{dim=0}`    any of these, with the text to use if the op has none
`{SHAPE}`, `{DTYPE}`, `{SLOT}`   those of the result
`{PARTS}`    the operands that are joined; `{INDEX}` a subscript of numbers and slices
"""


@dataclass
class Writer:
    """How a framework spells a program. `Program` fills in the templates of the passes."""

    rows: Iterable[Row]
    imports: str
    tensor: str  # takes the numbers, the dtype, and PyTorch's argument for a gradient
    forward: str = "{ops}\nresults = [{label}]"
    backward: str = ""
    slope: str = ""  # its `output` is the sum of the gradients, to be differentiated again
    custom: str = ""  # its `output` has the function `gradient` as its backward pass
    ones: str = "None"
    takes_numbers: bool = False  # in place of an operand that has the dtype of another
    tests: str = "np"  # the module whose `isfinite` takes the framework's tensors
    setting: tuple[str, str] = ("", "")  # a line, and the dtypes or devices that need it
    name_of: Callable[[str], str] = str  # from an op's type to its name in the rows
    model: Callable[..., dict[str, bytes]] | None = None  # makes a file that holds the ops


def literal(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim:
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, list | tuple | range):
        return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, np.ndarray | np.generic | float) and is_numeric(np.asarray(value).dtype):
        # NumPy gives the fewest digits that tell the number from others of its dtype.
        return _NOT_FINITE.get(text := str(widened(np.asarray(value))[()]), text)
    if isinstance(value, str):
        return value if _TORCH_DTYPE.fullmatch(value) else _NOT_FINITE.get(value, ascii(value))
    if value is None or isinstance(value, int):
        return repr(value)
    raise LookupError(value)


def comment(text: str) -> str:
    return "# " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@dataclass
class Call:
    writer: Writer
    operation: Operation
    name_of: Callable[[TensorRecord], str]
    shape_of: Callable[[TensorRecord], Shape] = lambda record: record.shape or ()

    def text(self) -> str:
        writer, operation = self.writer, self.operation
        # A public call gives only the first output, unless it is written to choose.
        gives_it = not operation.record.output_slot or operation.has(Trait.UPDATES) or writer.model
        for key in (writer.name_of(operation.node.op_type), f"@{operation.op}", "*"):
            for row, ops in writer.rows:
                with suppress(LookupError):
                    name = {x.split(":")[0]: x.split(":")[-1] for x in ops.split()}[key]
                    template = row if isinstance(row, str) else row(self)
                    if gives_it or "{SLOT}" in template or "{INDEX}" in template:
                        return _FIELD.sub(self._filled, template.replace("NAME", name))
        raise LookupError(operation.node.op_type)

    def given(self, position: int) -> list[Any]:
        """The records of an argument: several, if it is a list."""
        pairs = zip(self.operation.node.positions, self.operation.inputs, strict=False)
        return [each for place, each in pairs if place == position]

    def _filled(self, field: re.Match[str]) -> str:
        if (text := self._field(field[1])) is None and field[2] is None:
            raise LookupError(field[1])
        return field[2] if text is None else text

    def _field(self, key: str) -> str | None:
        operation, record, node = self.operation, self.operation.record, self.operation.node
        options = [each for each in node.attrs if each not in (MODULE, REPEATS, "out")]
        match key:
            case _ if key.isdecimal() and self.given(int(key)) == [None]:
                given = operation.run.graph.nodes[node_of(node.inputs[int(key)])]
                return literal(given.attrs[LITERAL])
            case _ if key.isdecimal():
                return next(map(self._operand, self.given(int(key))), None)
            case _ if key[0] == "#" and (records := self.given(int(key[1:]))):
                value = value_if_kept(operation.run, records[0])
                return None if value is None else literal(value.tolist())
            case _ if key[0] == "@" and (setting := operation.setting(key[1:])) is not None:
                return literal(setting)
            case "*":
                places = range(max(node.positions, default=-1) + 1)
                return ", ".join(self._field(str(k)) or "None" for k in places)
            case "**" if all(re.fullmatch(r"[a-z_]+", each) for each in options):
                return "".join(f", {each}={literal(node.attrs[each])}" for each in options)
            case "SHAPE":
                return literal(self.shape_of(record))
            case "DTYPE":
                return dtype_named(record.dtype).name
            case "SLOT":
                return literal(record.output_slot)
            case "PARTS":
                parts = [each for k, each in operation.read() if operation.roles[k] == "x"]
                return f"[{', '.join(map(self._operand, parts))}]"
            case "INDEX" if isinstance(index := operation.setting("index"), tuple):
                return ", ".join(map(_subscript, index))
        return literal(node.attrs[key]) if key in node.attrs else None

    def _operand(self, given: TensorRecord) -> str:
        """A constant that needs no tensor stands in the call as a number."""
        operation, nodes = self.operation, self.operation.run.graph.nodes
        scalars = [x for x in operation.given if not x.shape]
        constants = [x for x in scalars if nodes[x.node_name].kind is Kind.CONSTANT]
        is_typed = any(x not in constants and x.dtype == given.dtype for x in operation.given)
        fits = self.writer.takes_numbers and operation.flow in (Flow.ELEMENTWISE, Flow.SELECT)
        fits = (fits and is_typed) or nodes[given.node_name].op_type == "scalar"  # Python's own
        value = value_if_kept(operation.run, given) if fits and given in constants else None
        is_a_number = value is not None and value.dtype.kind not in "cOSU"
        return literal(value) if is_a_number else self.name_of(given)


def _subscript(item: Any) -> str:
    if isinstance(item, slice):
        stop = None if (item.stop or 0) >= _OPEN_END else item.stop
        bounds = [item.start or None, stop, *([] if item.step in (None, 1) else [item.step])]
        return ":".join("" if each is None else literal(each) for each in bounds)
    if isinstance(item, np.ndarray):
        raise LookupError("an array of indices")
    return "..." if item is ... else literal(item)
