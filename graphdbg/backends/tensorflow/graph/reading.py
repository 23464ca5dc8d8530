"""Reads a graph into a program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.graph import node_of
from graphdbg.model.ordering import in_dependency_order, reachable


def read_program(
    graph: Any,
    fetches: Sequence[Any],
    targets: Sequence[Any],
    feeds: Sequence[Any],
    connections: Mapping[str, str],
    flattens_calls: bool = False,
) -> Program:
    """Walks back from the fetches, stopping at feeds, as the session itself does.

    With `flattens_calls`, the ops of a function are not named under the op that calls it.
    """
    program = Program({tensor.name for tensor in feeds}, connections)
    roots = [tensor.op for tensor in fetches if tensor.name not in program.fed]
    # By name, since tf.Assert, for one, returns its op in a wrapper.
    roots += [graph.get_operation_by_name(op.name) for op in targets]
    _Reader(program, graph, flattens_calls).read(roots, {tensor.op for tensor in feeds})
    return program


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


class _Reader:
    def __init__(self, program: Program, graph: Any, flattens_calls: bool) -> None:
        self._program, self._graph, self._flattens_calls = program, graph, flattens_calls
        self.by_name, self.variable_of = program.by_name, program.variable_of
        self._calling: list[Any] = []

    def read(self, roots: Sequence[Any], fed: set[Any]) -> None:
        needed = reachable(roots, self._needs)
        self._only_fed = fed - needed
        ops = [op for op in self._graph.get_operations() if op in needed or op in fed]
        self._names = UniqueNames(op.name for op in ops)
        self._program.schedule = self._spell_out(ops, _Context())
        self._program.opaque |= self._flows()

    def _data_inputs(self, op: Any) -> list[Any]:
        if op.graph is self._graph and f"{op.name}:0" in self._program.connections:
            return [self._graph.get_tensor_by_name(self._program.connections[f"{op.name}:0"])]
        return list(op.inputs)

    def _needs(self, op: Any) -> list[Any]:
        fed = self._program.fed if op.graph is self._graph else ()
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
        has_v1_loops = any(each.frame for each in instructions)
        return grouped_by_loop(instructions, 0) if has_v1_loops else list(instructions)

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
        if f"{name}:0" in self._program.connections:
            instruction.role, instruction.type = OpRole.ROUTE, "Identity"
        elif not fed and op.type not in op_types.PLACEHOLDERS:
            self._locate(instruction)
            instruction.role = self._role(instruction)
        self.by_name[name] = instruction
        return instruction

    def _mark_opaque(self, instruction: Instruction) -> None:
        for slot, name in enumerate(instruction.outputs):
            if op_types.is_opaque(instruction.op, slot, instruction.dtypes[slot]):
                self._program.opaque.add(name)

    def _flows(self) -> set[str]:
        """The floats that only order a tensor array's reads and writes.

        A gradient loop sums them up from a plain zero, so they are followed round back edges too.
        """
        made = [
            name
            for each in self._program
            if each.type.startswith("TensorArray")
            for slot, name in enumerate(each.outputs)
            if op_types.is_flow(each.op, slot)
        ]

        def handed_on(flow: str) -> Iterator[str]:
            for user in self._program.users_of([flow]):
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
        in_loop = bool(instruction.frame[:-1] if instruction.type == "Exit" else instruction.frame)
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
            self._program.opaque.discard(instruction.outputs[0])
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
        if (role := _role_with_bodies(op, self._flattens_calls)) is None:
            return None
        functions = {key: x.name for key, x in op_types.functions_of(op.node_def).items()}
        functions = functions or {"": op.type}
        arguments = instruction.inputs[1:] if role is OpRole.BRANCH else instruction.inputs
        count = len(arguments)
        if role is OpRole.FOLD:
            count = len(private.function_definition(functions["body"]).signature.input_arg)
        graphs = {key: private.function_graph(op.graph, x, count) for key, x in functions.items()}
        if None in graphs.values() or functions in self._calling:
            return OpRole.EXTERNAL
        first: Schedule = []
        if role is OpRole.LOOP:
            arguments = self._loop_arguments(instruction, graphs["body"])
        elif role is OpRole.FOLD:
            first, arguments = self._fold_arguments(instruction, graphs["body"])
        self._calling.append(functions)
        for key, graph in graphs.items():
            body = instruction.bodies[key] = self._body(instruction, key, graph, arguments)
            body.schedule[:0] = first
        self._calling.pop()
        for position, carried in instruction.carried.items():
            carried.inputs.append(body.results[position])
        results = arguments if role is OpRole.LOOP else body.results
        for output, result in zip(instruction.outputs, results, strict=False):
            if result in self.variable_of:
                self.variable_of[output] = self.variable_of[result]
        return role

    def _loop_arguments(self, loop: Instruction, body: Any) -> list[str]:
        """Makes an instruction for each value that the loop changes. The rest keep their names."""
        arguments = list(loop.inputs)
        for position, (given, result) in enumerate(zip(body.inputs, body.outputs, strict=False)):
            while result.op.type == "Identity":
                result = result.op.inputs[0]
            if result is not given and given.dtype.name != "resource":
                name = self._name(given.op.name.rpartition("/")[2], _Context(loop.name + "/"))
                carried = self._part_of(loop, name, OpRole.CARRIED, arguments[position], [given])
                loop.carried[position], arguments[position] = carried, carried.outputs[0]
        return arguments

    def _fold_arguments(self, fold: Instruction, body: Any) -> tuple[Schedule, list[str]]:
        """Its function takes the state, an element, and what it has captured."""
        count = len(fold.op.get_attr("Tstate"))
        dataset, captured = fold.inputs[0], fold.inputs[1 + count :]
        parts = body.inputs[count : len(body.inputs) - len(captured)]
        name = self._names.take(f"{fold.name}/element")
        element = self._part_of(fold, name, OpRole.ELEMENT, dataset, parts)
        for k, given in enumerate(fold.inputs[1 : 1 + count]):
            name = self._names.take(f"{fold.name}/state")
            fold.carried[k] = self._part_of(fold, name, OpRole.CARRIED, given, [body.inputs[k]])
        state = [each.outputs[0] for each in fold.carried.values()]
        return [element], [*state, *element.outputs, *captured]

    def _part_of(
        self, loop: Instruction, name: str, role: OpRole, source: str, tensors: Sequence[Any]
    ) -> Instruction:
        """Stands for some arguments of a loop's body."""
        kind = "LoopVariable" if role is OpRole.CARRIED else "DatasetElement"
        outputs = [f"{name}:{slot}" for slot in range(len(tensors))]
        dtypes = [each.dtype.name for each in tensors]
        made = Instruction(name, loop.op, kind, role, [source], [], outputs, dtypes, "", inner=True)
        self._mark_opaque(made)
        if role is OpRole.CARRIED and source in self._program.opaque:
            self._program.opaque.update(outputs)
        self.by_name[name] = made
        return made

    def _body(
        self, instruction: Instruction, key: str, graph: Any, arguments: Sequence[str]
    ) -> Body:
        given = {tensor.name: name for tensor, name in zip(graph.inputs, arguments, strict=True)}
        is_flat = self._flattens_calls and instruction.type in op_types.CALLS
        outer_scope = "".join(instruction.name.rpartition("/")[:2])
        scope = _Context(
            prefix=outer_scope if is_flat else instruction.name + "/",
            function=str(graph.name or "function"),
            is_compiled=instruction.is_compiled or private.must_compile(instruction.op),
            runtime_prefix="/".join(filter(None, [instruction.runtime_name, key])) + "/",
            tensors=given,
            forward=instruction.forward and gradients.forward_body(*instruction.forward, key),
        )
        count = None if instruction.type == "ScanDataset" else len(instruction.outputs)
        outputs = graph.outputs[: 1 if key == "cond" else count]
        roots = [tensor.op for tensor in outputs] + list(graph.control_outputs)
        needed = reachable(roots, self._needs) - {tensor.op for tensor in graph.inputs}
        schedule = self._spell_out([op for op in graph.get_operations() if op in needed], scope)
        return Body(schedule, [scope.tensors[tensor.name] for tensor in outputs])


def _role_with_bodies(op: Any, has_folds: bool) -> OpRole | None:
    if op.type in op_types.LOOPS:
        return OpRole.LOOP
    if op.type in op_types.BRANCHES:
        return OpRole.BRANCH
    # An op with no definition is a function that is called by its name.
    if op.type in op_types.CALLS or private.op_definition(op.type) is None:
        return OpRole.CALL
    # AutoGraph makes a scan of `for batch in dataset`, and tells it by this attribute.
    is_a_loop = op.type == "ScanDataset" and not op.get_attr("use_default_device")
    return OpRole.FOLD if has_folds and (is_a_loop or op.type == "ReduceDataset") else None


def _own_name(op: Any) -> str:
    """In a saved function, an op that is named as one of the function's results gains `_0`."""
    base = op.name.removesuffix("_0")
    return base if not op.traceback and base.islower() else op.name  # type: ignore[no-any-return]
