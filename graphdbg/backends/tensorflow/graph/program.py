"""The ops that a call executes, with the bodies of loops, branches and functions spelled out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.shared.names import UniqueNames
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph import collectives, gradients, op_types
from graphdbg.backends.tensorflow.graph.instructions import (
    Body,
    Instruction,
    OpRole,
    Schedule,
    grouped_by_loop,
    instructions_in,
)
from graphdbg.model.graph import node_of
from graphdbg.model.ordering import in_dependency_order, reachable


@dataclass
class _Context:
    """One graph being spelled out: the top one, or a function's at one call site."""

    prefix: str = ""
    runtime_prefix: str = ""
    tensors: dict[str, str] = field(default_factory=dict)
    """The run's names for tensors that come from outside the scope."""
    forward: tuple[str, Any] | None = None
    """The name and graph of the body that this one differentiates."""
    function: str = ""
    """Empty for the top graph."""
    is_compiled: bool = False


class Program:
    """Walks back from the fetches, stopping at feeds, as the session itself does."""

    def __init__(
        self,
        graph: Any,
        fetches: Sequence[Any],
        targets: Sequence[Any],
        feeds: Sequence[Any],
        connections: Mapping[str, str],
        flattens_calls: bool = False,
    ) -> None:
        """With `flattens_calls`, the ops of a function are not named under the op that calls it."""
        self.flattens_calls = flattens_calls
        self.by_name: dict[str, Instruction] = {}
        self.variable_of: dict[str, str] = {}
        """The variable behind each tensor that is a handle or a reference."""
        self.opaque: set[str] = set()
        self._constants: dict[Instruction, Any] = {}
        self._graph = graph
        self._connections = connections
        self.fed = {tensor.name for tensor in feeds}
        self._calling: list[Any] = []
        roots = [tensor.op for tensor in fetches if tensor.name not in self.fed]
        # By name, since tf.Assert, for one, returns its op in a wrapper.
        roots += [graph.get_operation_by_name(op.name) for op in targets]
        needed = reachable(roots, self._needs)
        self._only_fed = {tensor.op for tensor in feeds} - needed
        ops = [op for op in graph.get_operations() if op in needed or op in self._only_fed]
        self._names = UniqueNames(op.name for op in ops)
        self.schedule = self._spell_out(ops, _Context())
        self.opaque |= self._flows()

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.by_name.values())

    def constant(self, instruction: Instruction) -> Any:
        """A constant's value, from the graph: fetching it on each run would cost a copy."""
        if instruction not in self._constants:
            opaque = instruction.outputs[0] in self.opaque
            self._constants[instruction] = (
                None if opaque else tf.make_ndarray(instruction.op.get_attr("value"))
            )
        return self._constants[instruction]

    def producer(self, tensor_name: str) -> Instruction:
        return self.by_name[node_of(tensor_name)]

    def tensor(self, name: str) -> Any:
        """TensorFlow's own. A loop's variable has that of its first value."""
        each = self.producer(name)
        if each.role is OpRole.CARRIED:
            return self.tensor(each.inputs[0])
        return each.op.outputs[min(int(name.rpartition(":")[2]), len(each.op.outputs) - 1)]

    def dtype_of(self, name: str) -> str:
        return self.producer(name).dtypes[int(name.rpartition(":")[2])]

    @cached_property
    def last_uses(self) -> dict[Instruction, list[str]]:
        """For each op, the tensors that a replay no longer needs after it."""
        found: dict[Instruction, list[str]] = {}
        if any(each.frame for each in self):  # a v1 loop's ops do not run in the listed order
            return found
        for name, users in self.consumers.items():
            is_carried = any(each.role is OpRole.CARRIED for each in (*users, self.producer(name)))
            if not (is_carried or any(each.bodies for each in users)):
                found.setdefault(users[-1], []).append(name)
        return found

    @cached_property
    def consumers(self) -> dict[str, list[Instruction]]:
        """By tensor. A loop, branch or call consumes the results of its bodies."""
        found: dict[str, list[Instruction]] = {}
        for each in self:
            results = [name for body in each.bodies.values() for name in body.results]
            for name in [*each.inputs, *results]:
                found.setdefault(name, []).append(each)
        return found

    @cached_property
    def float_tensors(self) -> set[str]:
        return {
            name
            for each in self
            for name, dtype in zip(each.outputs, each.dtypes, strict=True)
            if "float" in dtype or "complex" in dtype
        }

    def _data_inputs(self, op: Any) -> list[Any]:
        if op.graph is self._graph and f"{op.name}:0" in self._connections:
            return [self._graph.get_tensor_by_name(self._connections[f"{op.name}:0"])]
        return list(op.inputs)

    def _needs(self, op: Any) -> list[Any]:
        fed = self.fed if op.graph is self._graph else ()
        producers = [tensor.op for tensor in self._data_inputs(op) if tensor.name not in fed]
        return producers + list(op.control_inputs)

    def _comes_after(self, op: Any) -> list[Any]:
        if op in self._only_fed:
            return []
        producers = [tensor.op for tensor in self._data_inputs(op)] + list(op.control_inputs)
        return [each for each in producers if not each.type.endswith("NextIteration")]

    def _spell_out(self, ops: list[Any], scope: _Context) -> Schedule:
        peers = collectives.from_peers(ops)
        # Where the graph leaves the order open, reads come before updates, as in practice.
        ops.sort(key=lambda op: bool(op_types.WRITES.match(op.type)))
        ops = in_dependency_order(
            ops, lambda op: self._comes_after(op) + [x.op for x in peers.get(op, ())]
        )
        names = {op: self._name(_own_name(op), scope) if scope.function else op.name for op in ops}
        for op, name in names.items():
            for slot in range(len(op.outputs)):
                scope.tensors[f"{op.name}:{slot}"] = f"{name}:{slot}"
        instructions = [self._instruction(op, names, scope) for op in ops]
        for each in (x for x in instructions if x.op in peers):
            given = tuple(scope.tensors[tensor.name] for tensor in peers[each.op])
            for inner in instructions_in([each]):
                if collectives.is_collective(inner.op):
                    inner.from_peers = given
        return (
            grouped_by_loop(instructions, 0)
            if any(instruction.frame for instruction in instructions)
            else list(instructions)
        )

    def _name(self, own_name: str, scope: _Context) -> str:
        # A body built inside a tf.function repeats its op's name as a scope.
        repeated = scope.prefix.rstrip("/").rpartition("/")[2] + "/"
        return self._names.take(scope.prefix + own_name.removeprefix(repeated))

    def _instruction(self, op: Any, names: Mapping[Any, str], scope: _Context) -> Instruction:
        name = names[op]
        fed = op in self._only_fed
        inputs = [] if fed else [scope.tensors[tensor.name] for tensor in self._data_inputs(op)]
        after = [] if fed else [names[each] for each in op.control_inputs if each in names]
        instruction = Instruction(
            name=name,
            op=op,
            type=op_types.plain_type(op.type),
            role=OpRole.FED,
            inputs=inputs,
            after=after,
            outputs=[f"{name}:{slot}" for slot in range(len(op.outputs))],
            dtypes=[tensor.dtype.base_dtype.name for tensor in op.outputs],
            runtime_name=scope.runtime_prefix + op.name,
            inner=bool(scope.function),
            forward=gradients.forward_of(op, scope.prefix, scope.forward),
            is_compiled=scope.is_compiled,
            function=scope.function,
        )
        if instruction.forward and (forward := instruction.forward[1]) in names:
            instruction.forward = (names[forward], forward)
        self._mark_opaque(instruction)
        if f"{name}:0" in self._connections:
            instruction.role, instruction.type = OpRole.ROUTE, "Identity"
        elif not fed and op.type not in op_types.PLACEHOLDERS:
            self._locate(instruction)
            instruction.role = self._role(instruction)
        self.by_name[name] = instruction
        return instruction

    def _mark_opaque(self, instruction: Instruction) -> None:
        for slot, (name, dtype) in enumerate(
            zip(instruction.outputs, instruction.dtypes, strict=True)
        ):
            if op_types.is_opaque(instruction.op, slot, dtype):
                self.opaque.add(name)

    def _flows(self) -> set[str]:
        """The floats that only order a tensor array's reads and writes.

        A gradient loop sums them up from a plain zero, so they are followed round back edges too.
        """
        made = [
            name
            for each in self
            if each.type.startswith("TensorArray")
            for slot, name in enumerate(each.outputs)
            if op_types.is_flow(each.op, slot)
        ]

        def handed_on(flow: str) -> Iterator[str]:
            for user in self.consumers.get(flow, ()):
                if user.type in op_types.FLOW_CARRIERS or user.role is OpRole.CARRIED:
                    yield from user.outputs if user.type == "Switch" else user.outputs[:1]

        return reachable(made, handed_on)

    def _locate(self, instruction: Instruction) -> None:
        """Works out the v1 loops and branches around an instruction from its inputs."""
        paths = []
        for name in [*instruction.inputs, *(f"{each}:-1" for each in instruction.after)]:
            producer = self.by_name.get(node_of(name))
            if producer is None or producer.type == "NextIteration":
                continue
            frame = producer.frame[:-1] if producer.type == "Exit" else producer.frame
            instruction.frame = max(instruction.frame, frame, key=len)
            conditions = producer.conditions
            if producer.type == "Switch" and self._type_of(producer.inputs[1]) != "LoopCond":
                conditions |= {(producer.inputs[1], int(name.rpartition(":")[2]))}
            paths.append(conditions)
        if instruction.type == "Merge":
            instruction.conditions = frozenset.intersection(
                *paths[: len(instruction.inputs)] or [frozenset()]
            )
        elif any(paths):
            instruction.conditions = frozenset().union(*paths)
        if instruction.type == "Enter":
            instruction.frame += (instruction.op.get_attr("frame_name").decode(),)
        in_loop = len(instruction.frame) > (instruction.type == "Exit")
        instruction.inner |= in_loop or bool(instruction.conditions) or instruction.type == "Switch"
        instruction.inner |= not instruction.op.graph.is_fetchable(instruction.op)

    def _type_of(self, tensor_name: str) -> str:
        instruction = self.by_name.get(node_of(tensor_name))
        return instruction.type if instruction else ""

    def _role(self, instruction: Instruction) -> OpRole:
        op = instruction.op
        if instruction.type == "Const":
            return OpRole.CONSTANT
        if instruction.type in op_types.VARIABLES:
            self.variable_of[instruction.outputs[0]] = instruction.name
            self.opaque.discard(instruction.outputs[0])
            return OpRole.VARIABLE
        handles = {
            position: self.variable_of[name]
            for position, name in enumerate(instruction.inputs)
            if name in self.variable_of
        }
        if instruction.type in op_types.ROUTES:
            self._pass_variable(instruction, handles.get(0))
            return OpRole.ROUTE
        if (role := self._spell_out_bodies(instruction)) is not None:
            return role
        if handles and instruction.type in op_types.READS:
            instruction.variables = {0: handles[0]} if 0 in handles else {}
            return OpRole.READ if instruction.variables else OpRole.EXTERNAL
        if 0 in handles and op_types.WRITES.match(instruction.type):
            arguments = op.op_def.input_arg
            instruction.variables = {
                position: variable
                for position, variable in handles.items()
                if arguments[position].is_ref or op.inputs[position].dtype.name == "resource"
            }
            self._pass_variable(instruction, handles[0])
            return OpRole.WRITE
        if op_types.HARMLESS_STATEFUL.match(instruction.type) or instruction.type == "Print":
            return OpRole.PURE
        calls_function = any(attr.type in ("func", "list(func)") for attr in op.op_def.attr)
        if private.is_stateful(op) or calls_function or op_types.CALLS_OUT.match(instruction.type):
            return OpRole.EXTERNAL
        return OpRole.PURE

    def _pass_variable(self, instruction: Instruction, variable: str | None) -> None:
        for name, tensor in zip(instruction.outputs, instruction.op.outputs, strict=True):
            if variable and (private.is_ref(tensor.dtype) or tensor.dtype.name == "resource"):
                self.variable_of[name] = variable

    def _spell_out_bodies(self, instruction: Instruction) -> OpRole | None:
        op = instruction.op
        if instruction.type in op_types.LOOPS:
            role, functions = OpRole.LOOP, {key: op.get_attr(key).name for key in ("cond", "body")}
        elif instruction.type in op_types.BRANCHES and instruction.type.endswith("If"):
            role = OpRole.BRANCH
            functions = {key: op.get_attr(f"{key}_branch").name for key in ("then", "else")}
        elif instruction.type in op_types.BRANCHES:
            role = OpRole.BRANCH
            functions = {f"branch{k}": each.name for k, each in enumerate(op.get_attr("branches"))}
        elif instruction.type in op_types.CALLS:
            role, functions = OpRole.CALL, {"": op.get_attr("f").name}
        elif self.flattens_calls and _is_a_fold(op):
            role, functions = OpRole.FOLD, {"body": op.get_attr("f").name}
        elif private.op_definition(op.type) is None:  # a function that is called by its name
            role, functions = OpRole.CALL, {"": op.type}
        else:
            return None
        arguments = instruction.inputs[1:] if role is OpRole.BRANCH else instruction.inputs
        if role is OpRole.FOLD:
            return self._spell_out_fold(instruction, functions["body"])
        graphs = {
            key: private.function_graph(op.graph, name, len(arguments))
            for key, name in functions.items()
        }
        if any(graph is None for graph in graphs.values()) or functions in self._calling:
            return OpRole.EXTERNAL
        if role is OpRole.LOOP:
            arguments = self._carry(instruction, graphs["body"])
        self._calling.append(functions)
        for key, graph in graphs.items():
            instruction.bodies[key] = self._body(instruction, key, graph, arguments)
        self._calling.pop()
        for position, carried in instruction.carried.items():
            carried.inputs.append(instruction.bodies["body"].results[position])
        results = (
            arguments if role is OpRole.LOOP else next(iter(instruction.bodies.values())).results
        )
        for output, result in zip(instruction.outputs, results, strict=False):
            if result in self.variable_of:
                self.variable_of[output] = self.variable_of[result]
        return role

    def _spell_out_fold(self, fold: Instruction, function: str) -> OpRole:
        """Its function takes the state, an element, and what it has captured."""
        op = fold.op
        count = len(op.get_attr("Tstate"))
        state, captured = fold.inputs[1 : 1 + count], fold.inputs[1 + count :]
        total = len(private.function_definition(function).signature.input_arg)
        graph = private.function_graph(op.graph, function, total)
        if graph is None:
            return OpRole.EXTERNAL
        dtypes = [each.dtype.name for each in graph.inputs]
        name = self._names.take(f"{fold.name}/element")
        parts = [f"{name}:{slot}" for slot in range(total - count - len(captured))]
        element = self.by_name[name] = Instruction(
            name, op, "DatasetElement", OpRole.ELEMENT, fold.inputs[:1], [], parts,
            dtypes[count : count + len(parts)], runtime_name="", inner=True,
        )  # fmt: skip
        self._mark_opaque(element)
        for position, given in enumerate(state):
            name = self._names.take(f"{fold.name}/state")
            fold.carried[position] = self.by_name[name] = Instruction(
                name, op, "LoopVariable", OpRole.CARRIED, [given], [], [f"{name}:0"],
                [dtypes[position]], runtime_name="", inner=True,
            )  # fmt: skip
            self._mark_opaque(fold.carried[position])
        carried = [each.outputs[0] for each in fold.carried.values()]
        body = fold.bodies["body"] = self._body(fold, "body", graph, [*carried, *parts, *captured])
        body.schedule.insert(0, element)
        for position, each in fold.carried.items():
            each.inputs.append(body.results[position])
        return OpRole.FOLD

    def _carry(self, loop: Instruction, body: Any) -> list[str]:
        """Makes an instruction for each value that the loop changes. The rest keep their names."""
        arguments = list(loop.inputs)
        for position, (given, result) in enumerate(zip(body.inputs, body.outputs, strict=False)):
            while result.op.type == "Identity":
                result = result.op.inputs[0]
            if result is given or given.dtype.name == "resource":
                continue
            own_name = given.op.name.rpartition("/")[2]
            name = self._name(own_name, _Context(loop.name + "/"))
            carried = Instruction(
                name, loop.op, "LoopVariable", OpRole.CARRIED, [arguments[position]], [],
                [f"{name}:0"], [given.dtype.name], runtime_name="", inner=True,
            )  # fmt: skip
            if arguments[position] in self.opaque:
                self.opaque.add(carried.outputs[0])
            loop.carried[position] = self.by_name[name] = carried
            arguments[position] = carried.outputs[0]
        return arguments

    def _body(
        self, instruction: Instruction, key: str, graph: Any, arguments: Sequence[str]
    ) -> Body:
        given = {tensor.name: name for tensor, name in zip(graph.inputs, arguments, strict=True)}
        is_flat = self.flattens_calls and instruction.type in op_types.CALLS
        scope = _Context(
            prefix="".join(instruction.name.rpartition("/")[:2])
            if is_flat
            else instruction.name + "/",
            function=str(graph.name or "function"),
            is_compiled=instruction.is_compiled or private.must_compile(instruction.op),
            runtime_prefix="/".join(filter(None, [instruction.runtime_name, key])) + "/",
            tensors=given,
            forward=instruction.forward and gradients.forward_body(*instruction.forward, key),
        )
        count = (
            len(instruction.outputs) if instruction.type != "ScanDataset" else len(graph.outputs)
        )
        outputs = graph.outputs[: 1 if key == "cond" else count]
        roots = [tensor.op for tensor in outputs] + list(graph.control_outputs)
        needed = reachable(roots, self._needs) - {tensor.op for tensor in graph.inputs}
        schedule = self._spell_out([op for op in graph.get_operations() if op in needed], scope)
        return Body(schedule, [scope.tensors[tensor.name] for tensor in outputs])


def _is_a_fold(op: Any) -> bool:
    """AutoGraph makes a scan of `for batch in dataset`, and tells it by this attribute."""
    is_a_loop = op.type == "ScanDataset" and not op.get_attr("use_default_device")
    return is_a_loop or op.type == "ReduceDataset"


def _own_name(op: Any) -> str:
    """In a saved function, an op that is named as one of the function's results gains `_0`."""
    base = op.name.removesuffix("_0")
    return base if not op.traceback and base.islower() else op.name  # type: ignore[no-any-return]
