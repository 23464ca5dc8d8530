"""Finds a training step's loss and its loss scale in the graph."""

import re
from collections.abc import Iterable
from typing import Any

from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.run import RunFacts

_SCALE = re.compile(r"(dynamic_scale|current_loss_scale)(_\d+)*(:0)?$")
_SEED_OF_GRADIENTS = re.compile(r"/grad_ys_\d+$")
_LOSSES = "_graphdbg_losses"


def is_a_scale(variable: str) -> bool:
    """By the names that Keras 3, tf-keras and TensorFlow 1 give to a loss scale."""
    return bool(_SCALE.search(variable))


def scales_in(program: Program) -> list[str]:
    return [x.name for x in program if x.role is OpRole.VARIABLE and is_a_scale(x.name)]


def note_losses(tensors: Iterable[Any]) -> None:
    """Of a graph that is being built. A gradient tape leaves no sign of what it was given."""
    for each in tensors:
        setattr(each.graph, _LOSSES, {*getattr(each.graph, _LOSSES, ()), each.name})


def loss_of(program: Program) -> str | None:
    """The scalar that is differentiated, if there is exactly one."""
    found: set[str] = set()
    for each in program:
        if noted := getattr(each.op.graph, _LOSSES, None):
            pairs = zip(each.outputs, each.op.outputs, strict=False)
            found.update(name for name, tensor in pairs if tensor.name in noted)
        if _SEED_OF_GRADIENTS.search(each.name) and not each.inner:
            users = program.consumers.get(each.outputs[0], ())
            found.update(f"{user.forward[0]}:0" for user in users if user.forward)
    if len(found) != 1:
        return None
    (loss,) = found
    is_known = loss.rpartition(":")[0] in program.by_name
    return loss if is_known and program.tensor(loss).shape.rank in (0, None) else None


def loss_facts(program: Program, loss: str | None, scale: float | None) -> RunFacts:
    """`scale` is the value of the program's loss scale, if it has exactly one."""
    if loss is None:
        return RunFacts(loss_scale=scale)
    product = program.producer(loss)
    if product.type != "Mul":
        return RunFacts(loss=loss, loss_scale=1.0)
    if scale is None:  # the factor may be a scale of the program's own
        return RunFacts(loss=loss)
    # Each library writes the product as `loss * scale`.
    return RunFacts(loss=product.inputs[0], loss_scale=scale)


def in_differentiated_loops(program: Program) -> set[Instruction]:
    """The ops of each body whose iterations the run keeps anyway, for its gradients."""
    outermost = {x.name: item for item in program.schedule for x in instructions_in([item])}
    for call in program.schedule:
        if isinstance(call, Instruction) and call.role is OpRole.CALL and program.flattens_calls:
            inside = call.bodies[""].schedule
            outermost |= {x.name: item for item in inside for x in instructions_in([item])}
    pairs = ((x, program.by_name.get(x.forward[0])) for x in program if x.forward)
    bodies = {
        (forward.function, forward.frame)
        for each, forward in pairs
        if forward and outermost.get(each.name) is not outermost.get(forward.name)
    }
    return {each for each in program if (each.function, each.frame) in bodies}
