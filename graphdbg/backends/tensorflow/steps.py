"""The ops that a call executes, with the bodies of loops, branches and functions spelled out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import tensorflow as tf

from graphdbg.backends.ordering import in_dependency_order, reachable
from graphdbg.backends.tensorflow import gradients, op_types, private
from graphdbg.model.graph import node_of


class Role(Enum):
    FED = auto()
    CONSTANT = auto()
    VARIABLE = auto()
    PURE = auto()
    ROUTE = auto()
    READ = auto()
    WRITE = auto()
    EXTERNAL = auto()
    """Its effect or its result belongs to the program, so it must never run twice."""
    CALL = auto()
    BRANCH = auto()
    LOOP = auto()
    CARRIED = auto()
    """A v2 loop's variable."""


@dataclass(eq=False, slots=True)
class Step:
    """One op, under a name that is unique in the run. Tensors and steps go by such names."""

    name: str
    op: Any
    type: str
    role: Role
    inputs: list[str]
    after: list[str]
    outputs: list[str]
    dtypes: list[str]
    runtime_name: str
    inner: bool
    """Inside a loop, branch or function, where nothing can be fetched."""
    variables: dict[int, str] = field(default_factory=dict)
    """The variables that the op reads or writes, by input position."""
    frame: tuple[str, ...] = ()
    """The v1 loops around the op."""
    conditions: frozenset[tuple[str, int]] = frozenset()
    """The v1 branches that must be taken for the op to run."""
    bodies: dict[str, "Body"] = field(default_factory=dict)
    carried: dict[int, "Step"] = field(default_factory=dict)
    forward: tuple[str, Any] | None = None
    """The name and op that this one differentiates."""


@dataclass(eq=False)
class V1Loop:
    schedule: "Schedule"


Schedule = list[Step | V1Loop]


@dataclass
class Body:
    schedule: Schedule
    results: list[str]


@dataclass
class _Scope:
    """One graph being spelled out: the top one, or a function's at one call site."""

    prefix: str = ""
    runtime_prefix: str = ""
    tensors: dict[str, str] = field(default_factory=dict)
    """The run's names for tensors that come from outside the scope."""
    forward: tuple[str, Any] | None = None
    """The name and graph of the body that this one differentiates."""


class Steps:
    """Walks back from the fetches, stopping at feeds, as the session itself does."""

    def __init__(
        self,
        graph: Any,
        fetches: Sequence[Any],
        targets: Sequence[Any],
        feeds: Sequence[Any],
        connections: Mapping[str, str],
    ) -> None:
        self.by_name: dict[str, Step] = {}
        self.variable_of: dict[str, str] = {}
        """The variable behind each tensor that is a handle or a reference."""
        self.opaque: set[str] = set()
        self._flows: set[str] = set()
        self._constants: dict[Step, Any] = {}
        self._graph = graph
        self._connections = connections
        self.fed = {tensor.name for tensor in feeds}
        self._calling: list[Any] = []
        roots = [tensor.op for tensor in fetches if tensor.name not in self.fed] + list(targets)
        needed = reachable(roots, self._needs)
        self._only_fed = {tensor.op for tensor in feeds} - needed
        ops = [op for op in graph.get_operations() if op in needed or op in self._only_fed]
        self._taken = {op.name for op in ops}
        self.schedule = self._spell_out(ops, _Scope())

    def __iter__(self) -> Iterator[Step]:
        return iter(self.by_name.values())

    def constant(self, step: Step) -> Any:
        """A constant's value, from the graph: fetching it on each run would cost a copy."""
        if step not in self._constants:
            opaque = step.outputs[0] in self.opaque
            self._constants[step] = None if opaque else tf.make_ndarray(step.op.get_attr("value"))
        return self._constants[step]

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

    def _spell_out(self, ops: list[Any], scope: _Scope) -> Schedule:
        # Where the graph leaves the order open, reads come before updates, as in practice.
        ops.sort(key=lambda op: bool(op_types.WRITES.match(op.type)))
        ops = in_dependency_order(ops, self._comes_after)
        names = {op: self._name(_own_name(op), scope) if scope.prefix else op.name for op in ops}
        for op, name in names.items():
            for slot in range(len(op.outputs)):
                scope.tensors[f"{op.name}:{slot}"] = f"{name}:{slot}"
        steps = [self._step(op, names, scope) for op in ops]
        return _grouped_by_loop(steps, 0) if any(step.frame for step in steps) else list(steps)

    def _name(self, own_name: str, scope: _Scope) -> str:
        # A body built inside a tf.function repeats its op's name as a scope.
        repeated = scope.prefix.rstrip("/").rpartition("/")[2] + "/"
        base = name = scope.prefix + own_name.removeprefix(repeated)
        suffix = 0
        while name in self._taken:
            suffix += 1
            name = f"{base}_{suffix}"
        self._taken.add(name)
        return name

    def _step(self, op: Any, names: Mapping[Any, str], scope: _Scope) -> Step:
        name = names[op]
        fed = op in self._only_fed
        inputs = [] if fed else [scope.tensors[tensor.name] for tensor in self._data_inputs(op)]
        after = [] if fed else [names[each] for each in op.control_inputs if each in names]
        step = Step(
            name=name,
            op=op,
            type=op_types.plain_type(op.type),
            role=Role.FED,
            inputs=inputs,
            after=after,
            outputs=[f"{name}:{slot}" for slot in range(len(op.outputs))],
            dtypes=[tensor.dtype.base_dtype.name for tensor in op.outputs],
            runtime_name=scope.runtime_prefix + op.name,
            inner=bool(scope.prefix),
            forward=gradients.forward_of(op, scope.prefix, scope.forward),
        )
        self._mark_opaque(step)
        if f"{name}:0" in self._connections:
            step.role, step.type = Role.ROUTE, "Identity"
        elif not fed and op.type not in op_types.PLACEHOLDERS:
            self._locate(step)
            step.role = self._role(step)
        self.by_name[name] = step
        return step

    def _mark_opaque(self, step: Step) -> None:
        takes_flow = any(name in self._flows for name in step.inputs)
        for slot, (name, dtype) in enumerate(zip(step.outputs, step.dtypes, strict=True)):
            if op_types.is_opaque(step.op, slot, dtype, takes_flow):
                self.opaque.add(name)
                if op_types.is_flow(step.op, slot, takes_flow):
                    self._flows.add(name)

    def _locate(self, step: Step) -> None:
        """Works out the v1 loops and branches around a step from its inputs."""
        paths = []
        for name in [*step.inputs, *(f"{each}:-1" for each in step.after)]:
            producer = self.by_name.get(node_of(name))
            if producer is None or producer.type == "NextIteration":
                continue
            frame = producer.frame[:-1] if producer.type == "Exit" else producer.frame
            step.frame = max(step.frame, frame, key=len)
            conditions = producer.conditions
            if producer.type == "Switch" and self._type_of(producer.inputs[1]) != "LoopCond":
                conditions |= {(producer.inputs[1], int(name.rpartition(":")[2]))}
            paths.append(conditions)
        if step.type == "Merge":
            step.conditions = frozenset.intersection(*paths[: len(step.inputs)] or [frozenset()])
        elif any(paths):
            step.conditions = frozenset().union(*paths)
        if step.type == "Enter":
            step.frame += (step.op.get_attr("frame_name").decode(),)
        in_loop = len(step.frame) > (step.type == "Exit")
        step.inner |= in_loop or bool(step.conditions) or step.type == "Switch"
        step.inner |= not step.op.graph.is_fetchable(step.op)

    def _type_of(self, tensor_name: str) -> str:
        step = self.by_name.get(node_of(tensor_name))
        return step.type if step else ""

    def _role(self, step: Step) -> Role:
        op = step.op
        if step.type == "Const":
            return Role.CONSTANT
        if step.type in op_types.VARIABLES:
            self.variable_of[step.outputs[0]] = step.name
            self.opaque.discard(step.outputs[0])
            return Role.VARIABLE
        handles = {
            position: self.variable_of[name]
            for position, name in enumerate(step.inputs)
            if name in self.variable_of
        }
        if step.type in op_types.ROUTES:
            self._pass_variable(step, handles.get(0))
            return Role.ROUTE
        if (role := self._spell_out_bodies(step)) is not None:
            return role
        if handles and step.type in op_types.READS:
            step.variables = {0: handles[0]} if 0 in handles else {}
            return Role.READ if step.variables else Role.EXTERNAL
        if 0 in handles and op_types.WRITES.match(step.type):
            arguments = op.op_def.input_arg
            step.variables = {
                position: variable
                for position, variable in handles.items()
                if arguments[position].is_ref or op.inputs[position].dtype.name == "resource"
            }
            self._pass_variable(step, handles[0])
            return Role.WRITE
        if op_types.HARMLESS_STATEFUL.match(step.type) or step.type == "Print":
            return Role.PURE
        calls_function = any(attr.type in ("func", "list(func)") for attr in op.op_def.attr)
        if private.is_stateful(op) or calls_function or op_types.CALLS_OUT.match(step.type):
            return Role.EXTERNAL
        return Role.PURE

    def _pass_variable(self, step: Step, variable: str | None) -> None:
        for name, tensor in zip(step.outputs, step.op.outputs, strict=True):
            if variable and (private.is_ref(tensor.dtype) or tensor.dtype.name == "resource"):
                self.variable_of[name] = variable

    def _spell_out_bodies(self, step: Step) -> Role | None:
        op = step.op
        if step.type in op_types.LOOPS:
            role, functions = Role.LOOP, {key: op.get_attr(key).name for key in ("cond", "body")}
        elif step.type in op_types.BRANCHES and step.type.endswith("If"):
            role = Role.BRANCH
            functions = {key: op.get_attr(f"{key}_branch").name for key in ("then", "else")}
        elif step.type in op_types.BRANCHES:
            role = Role.BRANCH
            functions = {f"branch{k}": each.name for k, each in enumerate(op.get_attr("branches"))}
        elif step.type in op_types.CALLS:
            role, functions = Role.CALL, {"": op.get_attr("f").name}
        elif private.op_definition(op.type) is None:  # a function that is called by its name
            role, functions = Role.CALL, {"": op.type}
        else:
            return None
        arguments = step.inputs[1:] if role is Role.BRANCH else step.inputs
        graphs = {
            key: private.function_graph(op.graph, name, len(arguments))
            for key, name in functions.items()
        }
        if any(graph is None for graph in graphs.values()) or functions in self._calling:
            return Role.EXTERNAL
        if role is Role.LOOP:
            arguments = self._carry(step, graphs["body"])
        self._calling.append(functions)
        for key, graph in graphs.items():
            step.bodies[key] = self._body(step, key, graph, arguments)
        self._calling.pop()
        for position, carried in step.carried.items():
            carried.inputs.append(step.bodies["body"].results[position])
        results = arguments if role is Role.LOOP else next(iter(step.bodies.values())).results
        for output, result in zip(step.outputs, results, strict=False):
            if result in self.variable_of:
                self.variable_of[output] = self.variable_of[result]
        return role

    def _carry(self, loop: Step, body: Any) -> list[str]:
        """Makes a step for each value that the loop changes. The rest keep their outer names."""
        arguments = list(loop.inputs)
        for position, (given, result) in enumerate(zip(body.inputs, body.outputs, strict=False)):
            while result.op.type == "Identity":
                result = result.op.inputs[0]
            if result is given or given.dtype.name == "resource":
                continue
            own_name = given.op.name.rpartition("/")[2]
            name = self._name(own_name, _Scope(loop.name + "/"))
            carried = Step(
                name, loop.op, "LoopVariable", Role.CARRIED, [arguments[position]], [],
                [f"{name}:0"], [given.dtype.name], runtime_name="", inner=True,
            )  # fmt: skip
            if arguments[position] in self.opaque:
                self.opaque.add(carried.outputs[0])
            loop.carried[position] = self.by_name[name] = carried
            arguments[position] = carried.outputs[0]
        return arguments

    def _body(self, step: Step, key: str, graph: Any, arguments: Sequence[str]) -> Body:
        given = {tensor.name: name for tensor, name in zip(graph.inputs, arguments, strict=True)}
        scope = _Scope(
            prefix=step.name + "/",
            runtime_prefix="/".join(filter(None, [step.runtime_name, key])) + "/",
            tensors=given,
            forward=step.forward and gradients.forward_body(*step.forward, key),
        )
        outputs = graph.outputs[: 1 if key == "cond" else len(step.outputs)]
        roots = [tensor.op for tensor in outputs] + list(graph.control_outputs)
        needed = reachable(roots, self._needs) - {tensor.op for tensor in graph.inputs}
        schedule = self._spell_out([op for op in graph.get_operations() if op in needed], scope)
        return Body(schedule, [scope.tensors[tensor.name] for tensor in outputs])


def _own_name(op: Any) -> str:
    """In a saved function, an op that is named as one of the function's results gains `_0`."""
    base = op.name.removesuffix("_0")
    return base if not op.traceback and base.islower() else op.name  # type: ignore[no-any-return]


def _grouped_by_loop(steps: Sequence[Step], depth: int) -> Schedule:
    """Gathers each v1 loop's steps into one item of the schedule."""
    members: dict[str, list[Step]] = {}
    for step in steps:
        if len(step.frame) > depth:
            members.setdefault(step.frame[depth], []).append(step)
    loops = {frame: V1Loop(_grouped_by_loop(each, depth + 1)) for frame, each in members.items()}
    item_of = {
        step.name: loops[step.frame[depth]] if len(step.frame) > depth else step for step in steps
    }
    needs: dict[Step | V1Loop, list[Step | V1Loop]] = {item: [] for item in item_of.values()}
    for step in steps:
        for name in [*map(node_of, step.inputs), *step.after]:
            needed = item_of.get(name)
            if needed and not (isinstance(needed, Step) and needed.type == "NextIteration"):
                needs[item_of[step.name]].append(needed)
    return in_dependency_order(list(needs), needs.__getitem__)


def steps_in(schedule: Iterable[Step | V1Loop]) -> Iterator[Step]:
    """Every step of a schedule, those of bodies too."""
    for item in schedule:
        if isinstance(item, V1Loop):
            yield from steps_in(item.schedule)
            continue
        for body in item.bodies.values():
            yield from steps_in(body.schedule)
        yield item
