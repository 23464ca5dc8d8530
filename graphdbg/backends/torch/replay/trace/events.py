"""A step's ops as events, with the value that each took and made."""

import copy
import time
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from graphdbg.backends.torch import private
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.replay.trace.schemas import Operator
from graphdbg.backends.torch.replay.trace.sites import OpSite
from graphdbg.backends.torch.replay.trace.versions import Event, Value, Versions

_Tensor = torch.Tensor


def given_to(operator: Operator, args: Any, kwargs: Any) -> Any:
    """The arguments in the schema's order."""
    if not operator.arguments:
        return tensors_in(args)
    if operator.name == "lift_fresh":  # its argument is the literal itself
        return ()
    return (*args, *map(kwargs.get, operator.arguments[len(args) :])) if kwargs else args


def autograd_place(site: OpSite) -> tuple[int | None, int]:
    """For `Event.autograd`, of the op that is about to run."""
    node = private.running_backward_node()
    if node is None or (torch.is_grad_enabled() and _is_a_new_forward_pass(node, site)):
        return None, private.next_sequence_number() - 1
    own = private.next_sequence_number() - 1 if torch.is_grad_enabled() else -1  # create_graph
    return private.forward_sequence_number(node), own


def _is_a_new_forward_pass(node: Any, site: OpSite) -> bool:
    """A checkpoint or an adjoint solver runs the model again in the midst of the backward pass."""
    return isinstance(node, BackwardCFunction) or site.passes_through(private.CHECKPOINT_FILE)


class Trace:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.memory = Versions(self.events)
        self.failed: Event | None = None
        self.started = time.perf_counter()

    def add(
        self, operator: Operator, given: list[Any], results: list[Any], site: OpSite, name: str = ""
    ) -> list[Value]:
        """An op that happened out of the tracer's sight. `given` may hold Values."""
        event = self.before(operator, given, site, (None, -1))
        event.outputs, event.name = [self.memory.made(each) for each in results], name
        return event.outputs

    def add_same(self, operator: Operator, value: Value, site: OpSite, name: str) -> Value:
        """Gives a value a node of another name."""
        event = Event(operator, [value], [copy.copy(value)], site, (None, -1), name)
        self.events.append(event)
        self.memory.held += event.outputs
        return event.outputs[0]  # type: ignore[no-any-return]

    def before(
        self, operator: Operator, given: Any, site: OpSite, autograd: tuple[int | None, int]
    ) -> Event:
        places = operator.written_in(given)
        read, uses = self.memory.read, not (operator.is_view or operator.leaves_uninitialized)
        arguments = []
        for place, item in enumerate(given):
            if isinstance(item, _Tensor):
                item = read(item, site, uses, place in places)
            elif type(item) is list and item and (isinstance(item[0], _Tensor) or item[0] is None):
                item = [x if x is None else read(x, site, uses, place in places) for x in item]
            elif type(item) is list and (nested := tensors_in(item)):  # a collective's
                item = [read(x, site, uses, place in places) for x in nested]
            arguments.append(item)
        for tensor in tensors_in([given[place] for place in places]):
            self.memory.before_write(tensor, operator.writes_a_part)
        event = Event(operator, arguments, [], site, autograd)
        self.events.append(event)
        return event

    def after(self, event: Event, given: Any, result: Any) -> None:
        assert event.operator
        memory, unset = self.memory, event.operator.leaves_uninitialized
        is_partial = event.operator.writes_a_part
        written = [given[place] for place in event.operator.written_in(given)]
        targets = set(map(id, tensors_in(written)))
        if event.operator.has_workspaces:
            memory.note_workspaces(tensors_in(result)[1:])
        new = (each for each in tensors_in(result) if id(each) not in targets)
        made = [memory.made(each, unset, event.operator.is_view) for each in new]
        event.outputs = [made] if type(result) is list and made else list(made)
        for item in written:
            values = [memory.written(each, unset, is_partial) for each in tensors_in(item)]
            event.outputs += [values] if type(item) is list else values
