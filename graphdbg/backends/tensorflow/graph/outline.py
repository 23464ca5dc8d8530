"""A graph that describes what a program ran eagerly. It is read like a session's, and never run."""

import gc
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graphdbg.backends.shared import keras
from graphdbg.backends.shared.names import UniqueNames
from graphdbg.backends.shared.stacks import graph_with_sources
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.describe import describe
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.graph.reading import read_program
from graphdbg.backends.tensorflow.integrations import keras_layers
from graphdbg.model.graph import MODULE, Graph, Kind, Node, Stack

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_./]|^[_/]+")
_REPLICA = re.compile(r"(?:^|/)replica_(\d+)/")


def op_name(name: str) -> str:
    return _NOT_IN_A_NAME.sub("", name.removesuffix(":0").replace("-", "_")).rstrip("/") or "tensor"


def named_leaves(name: str, structure: Any) -> list[tuple[str, Any]]:
    """`result.loss` for `result["loss"]`, in the order in which TensorFlow flattens them."""
    pairs = private.flatten_with_paths(structure)
    return [(".".join(map(str, (name, *path))), leaf) for path, leaf in pairs]


def variable_names(handles: Iterable[Any], known: Iterable[Any]) -> dict[int, str]:
    """The variables' names, by the id of each handle."""
    by_id = {id(each): each for each in handles}
    wanted = set(by_id)
    names = _names_among(wanted, known)
    if wanted - names.keys():
        everything = (each for each in gc.get_objects() if private.is_variable_type(type(each)))
        names |= _names_among(wanted - names.keys(), everything)
    return {key: names.get(key) or private.name_on(each) for key, each in by_id.items()}


def _names_among(wanted: set[int], variables: Iterable[Any]) -> dict[int, str]:
    parts = (part for each in variables for part in private.components_of(each))
    return {id(handle): name for handle, name in parts if id(handle) in wanted}


class VariableNames:
    """Names that tell variables apart from step to step. TensorFlow's own may repeat."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}

    def of(self, handles: Sequence[Any]) -> dict[int, str]:
        """By the serial number of each handle."""
        known = {key: each for key, each in self._known.items() if each[0]() is not None}
        new = {id(each): each for each in handles if id(each) not in known}
        unique = UniqueNames(name for _, name in known.values())
        for key, name in variable_names(new.values(), ()).items():
            known[key] = (weakref.ref(new[key]), unique.take(op_name(name)))
        self._known = known
        return {private.serial_of(each): known[id(each)][1] for each in handles}


class Outline:
    def __init__(self) -> None:
        self.graph = tf.Graph()
        self.fed: list[Any] = []
        self.constants: set[str] = set()
        """The fed tensors that the program took from outside, and was not given as arguments."""
        self.stacks: dict[Any, Stack] = {}
        """Of the ops that were not traced, but run."""
        self.replicas: dict[Any, int] = {}
        """The replica that ran each of those ops."""
        self.layers: dict[Any, keras.Layer | None] = {}

    def given(self, name: str, tensor: Any, variable: str | None, is_argument: bool) -> Any:
        """The tensor that stands for one from outside."""
        with self.graph.as_default():
            if variable is not None and (kind := private.variable_type(tensor)):
                dtype, shape = kind
                return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, name=op_name(variable))
            self.fed.append(tf.raw_ops.Placeholder(dtype=tensor.dtype, name=op_name(name)))
        if not is_argument:
            self.constants.add(self.fed[-1].op.name)
        return self.fed[-1]

    def results(self, named: Iterable[tuple[str, Any]]) -> list[Any]:
        with self.graph.as_default():
            return [tf.raw_ops.Identity(input=each, name=op_name(name)) for name, each in named]

    def program(self, results: Sequence[Any], targets: Sequence[Any]) -> Program:
        return read_program(self.graph, results, targets, self.fed, {}, flattens_calls=True)

    def described(self, program: Program) -> Graph:
        graph = describe(program, self.stacks)
        replicas = _replicas(program)
        for each in program:
            if (replica := self.replicas.get(each.op)) is not None:
                replicas |= dict.fromkeys(instructions_in([each]), replica)
        if replicas:
            replicas |= _given_to_one_replica(program, replicas)
        nodes, layer_of = [], dict(self.layers)
        for each in {each.op.graph for each in program}:
            layer_of |= keras_layers.layers_of(each)
        for instruction in program:
            node = graph.nodes[instruction.name]
            if node.name in self.constants:
                node = node._replace(kind=Kind.CONSTANT, op_type="tensor")
            op = instruction.forward[1] if instruction.forward else instruction.op
            node = keras.placed(node, layer_of.get(op))
            nodes.append(_with_replica(node, replicas.get(instruction)))
        return graph_with_sources(nodes, graph.translation)


def _replicas(program: Program) -> dict[Instruction, int]:
    """Replica 0 has no scope of its own, and is known by being on the first device."""
    found = {x: int(match[1]) for x in program if (match := _REPLICA.search(x.op.name))}
    devices = {each.op.device: number for each, number in found.items() if each.op.device}
    return {x: devices.get(x.op.device, 0) for x in program if x.op.device} if found else {}


def _given_to_one_replica(
    program: Program, replicas: Mapping[Instruction, int]
) -> dict[Instruction, int]:
    """A share of a batch belongs to the replica that takes it, wherever it is loaded."""
    found = {}
    for given in (x for x in program if x.role is OpRole.FED or x.meaning.op.name == "load"):
        users = program.users_of(given.outputs)
        numbers = {replicas[x] for x in users if x in replicas and x.role is not OpRole.CALL}
        if len(numbers) == 1:
            found[given] = numbers.pop()
    return found


def _with_replica(node: Node, replica: int | None) -> Node:
    if replica is None or node.kind not in (Kind.OP, Kind.FEED):
        return node
    module = " of ".join(filter(None, [node.attrs.get(MODULE), f"replica {replica}"]))
    return node._replace(attrs={**node.attrs, MODULE: module})
