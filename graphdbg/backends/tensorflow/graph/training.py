"""Finds a training step's loss and its loss scale in the graph."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.ordering import reachable
from graphdbg.model.run import RunFacts

_SCALE = re.compile(r"(dynamic_scale|current_loss_scale)(_\d+)*(:0)?$")
_SEED_OF_GRADIENTS = re.compile(r"/grad_ys_\d+$")
_LOSSES = "_graphdbg_losses"


def is_a_scale(variable: str) -> bool:
    """By the names that Keras 3, tf-keras and TensorFlow 1 give to a loss scale."""
    return bool(_SCALE.search(variable))


def note_losses(tensors: Iterable[Any]) -> None:
    """Of a graph that is being built. A gradient tape leaves no sign of what it was given."""
    for each in tensors:
        setattr(each.graph, _LOSSES, {*getattr(each.graph, _LOSSES, ()), each.name})


def differentiated_in(program: Program) -> Any:
    """The tensor whose gradients the program takes, or None unless there is exactly one."""
    found: dict[str, Any] = {}
    for graph in {each.op.graph for each in program}:
        found |= {name: graph.get_tensor_by_name(name) for name in getattr(graph, _LOSSES, ())}
    for each in program:
        if _SEED_OF_GRADIENTS.search(each.name) and not each.inner:
            users = program.users_of(each.outputs)
            found |= {x.forward[0]: x.forward[1].outputs[0] for x in users if x.forward}
    return next(iter(found.values())) if len(found) == 1 else None


def loss_facts(program: Program, tensor: Any, scale: float | None) -> RunFacts:
    """`tensor` is what was differentiated. `scale` is the loss scale, if there is exactly one."""
    if tensor is None or tensor.shape.rank:
        return RunFacts(loss_scale=scale)
    if tensor.op.type != "Mul":  # a product may hold a scale of the program's own
        scale = 1.0
    elif scale is not None:
        tensor = tensor.op.inputs[0]  # each library writes `loss * scale`
    makers = (each for each in program if each.op is tensor.op and each.role is not OpRole.CARRIED)
    loss = next((each.outputs[tensor.value_index] for each in makers), None)
    return RunFacts(loss=loss, loss_scale=scale)


def loss_among(program: Program, loss: str, fetch_names: Sequence[str]) -> str:
    """The result that is a copy of the loss, or else the loss itself."""

    def copied_from(name: str) -> Sequence[str]:
        each = program.producer(name)
        if each.role is OpRole.CALL:
            return [each.bodies[""].results[each.outputs.index(name)]]
        return each.inputs if each.type == "Identity" else ()

    return next((x for x in fetch_names if ":" in x and loss in reachable([x], copied_from)), loss)


def in_differentiated_loops(program: Program) -> set[Instruction]:
    """The ops of each body whose iterations the run keeps anyway, for its gradients."""
    outermost = {x.name: item for item in program.schedule for x in instructions_in([item])}
    for call in program.schedule:
        if isinstance(call, Instruction) and call.role is OpRole.CALL:
            inside = call.bodies[""].schedule
            outermost |= {x.name: item for item in inside for x in instructions_in([item])}
    pairs = ((x, program.by_name.get(x.forward[0])) for x in program if x.forward)
    bodies = {
        (forward.function, forward.frame)
        for each, forward in pairs
        if forward and outermost.get(each.name) is not outermost.get(forward.name)
    }
    return {each for each in program if (each.function, each.frame) in bodies}
