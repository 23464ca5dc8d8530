"""Makes a tape's calls again under the tracer, and leaves the program as it was."""

import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch

from graphdbg.backends.shared.stacks import stack_of
from graphdbg.backends.torch import private, retention, tensors
from graphdbg.backends.torch.arguments import Unrepeatable, thaw
from graphdbg.backends.torch.environment import EAGER, RandomState
from graphdbg.backends.torch.memory import Event, values_in
from graphdbg.backends.torch.nests import tensors_of
from graphdbg.backends.torch.operators import Operator
from graphdbg.backends.torch.ops import COLLECTIVE_NAMESPACES
from graphdbg.backends.torch.sites import Site
from graphdbg.backends.torch.tape import Entry, Held, Kind, Made, Tape
from graphdbg.backends.torch.trace import given_to, tensors_in
from graphdbg.backends.torch.traced import Traced
from graphdbg.backends.torch.tracer import Tracer
from graphdbg.model.ordering import reachable
from graphdbg.model.values import Array

LARGE_WEIGHTS_BYTES = 1 << 26
_COLLECTIVE = Operator("collective", "c10d", arguments=("tensors",))
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


class Injection(NamedTuple):
    """A value to put in place of one that an earlier replay of the same entries gave."""

    event: int
    place: int
    """Among the event's outputs, or with `is_literal` among its arguments."""
    is_literal: bool
    value: Array


class _ReplayTracer(Tracer):
    """Backs up what the replay writes to of the program's own, and applies an injection."""

    def __init__(self, most_bytes: float, injection: Injection | None) -> None:
        super().__init__(most_bytes, keeps_statistics=True)
        self._injection = injection
        self._backups: dict[int, tuple[Any, Any]] = {}

    def run(self, operator: Operator, event: Event, op: Any, args: Any, kwargs: Any) -> Any:
        if operator.namespace in COLLECTIVE_NAMESPACES:
            raise Unrepeatable("it would have to talk to other processes")
        given = given_to(operator, args, kwargs)
        for tensor in tensors_in([given[place] for place in operator.written_in(given)]):
            self._back_up(tensor)
        injection, events = self._injection, self.trace.events
        if injection is None or injection.event >= len(events):
            return private.call_op(op, args, kwargs)
        if events[injection.event] is not event:  # a tensor from outside
            self.after(events[injection.event])
        elif injection.is_literal:
            self._injection = None
            number = event.arguments[injection.place] = injection.value.item()
            args = [number if k == injection.place else each for k, each in enumerate(args)]
        result = private.call_op(op, args, kwargs)
        if self._injection and operator.is_view:  # its base must stay as it is
            return [each.clone() for each in result] if type(result) is list else result.clone()
        return result

    def after(self, event: Event) -> None:
        injection, events = self._injection, self.trace.events
        if injection and injection.event < len(events) and events[injection.event] is event:
            self._injection = None
            tensor = values_in(event.outputs)[injection.place].tensor
            self._back_up(tensor)
            with private.Quiet():
                tensor.data.copy_(tensors.from_host(injection.value, tensor))

    def _back_up(self, tensor: Any) -> None:
        storage = self.trace.memory.storage_of(tensor)
        if storage and storage.outside and private.storage_key(tensor) not in self._backups:
            with private.Quiet():
                copy = tensor.untyped_storage().clone()
            self._backups[private.storage_key(tensor)] = (tensors.alias(tensor), copy)

    def undo_writes(self) -> None:
        for tensor, backup in self._backups.values():
            self.trace.memory.before_write(tensor)
            tensor.untyped_storage().copy_(backup)


class _GraphRunner(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs what dynamo captured, and gives each op the lines that it was captured from."""

    def __init__(self, graph: Any, tracer: Tracer, site: Site) -> None:
        super().__init__(graph)
        self._tracer, self._outer = tracer, site.stack()

    def run_node(self, node: Any) -> Any:
        found = _FRAME.findall(node.meta.get("stack_trace") or "")
        inner = stack_of((file, int(line), function) for file, line, function in found)
        frame, sites = sys._getframe(), self._tracer.sites
        sites.stand_in(frame, Site(None, 0, None, (), self._outer + inner))
        try:
            return super().run_node(node)
        finally:
            sites.drop_stand_in(frame)


class Replay:
    """Weights are stood in for by new leaves, so that no real gradient or gradient hook is touched."""

    def __init__(
        self, tape: Tape, entries: Sequence[Entry], injection: Injection | None = None
    ) -> None:
        self._tape, self._entries = tape, entries
        weights = (each for each in tape.weights() if tensors.is_readable(each))
        self._is_large = sum(each.nbytes for each in weights) > LARGE_WEIGHTS_BYTES
        self._tracer = _ReplayTracer(retention.MOST_BYTES_HELD, injection)
        self._traced = Traced(self._tracer)
        self._undoing = ExitStack()
        self._results: dict[Entry, list[Any]] = {}
        self._copies: dict[object, Any] = {}
        """By Held, and by the id of a weight."""
        self._weights: list[Any] = []
        self._went_backward = False

    def run(self, feeds: Sequence[Held], wanted: Sequence[Made | Held], site: Site) -> Traced:
        """`wanted` are the step's results. `site` is where it was called from."""
        traced, memory = self._traced, self._tracer.trace.memory
        last_use = {made.entry: entry for entry in self._entries for made in entry.sources}
        kept = {each.entry for each in wanted if isinstance(each, Made)}
        with self._undoing as undoing, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real run has given them
            undoing.callback(RandomState(with_others=True).restore)
            undoing.callback(self._tracer.undo_writes)
            undoing.enter_context(EAGER)
            try:
                for held in feeds:
                    memory.read(self._resolve(held), site)
                for entry in self._entries:
                    if not self._is_left_out(entry):
                        self._replay(entry)
                    for made in entry.sources:
                        if last_use[made.entry] is entry and made.entry not in kept:
                            self._results.pop(made.entry, None)
            except Unrepeatable as reason:
                traced.notes.append(f"The replay stopped early: {reason}.")
            available = (x for x in wanted if isinstance(x, Held) or x.entry in self._results)
            traced.results += [traced.value_of(self._resolve(each), site) for each in available]
            for weight in self._weights:
                self._note_gradient(weight, site)
            traced.note_state(self._weights, site, self._tape.is_scratch)
        if self._tracer.trouble:
            raise self._tracer.trouble
        return traced

    def _is_left_out(self, entry: Entry) -> bool:
        """What was done to gradients: to old ones, or to those of a large model, which are not kept."""
        if not entry.from_gradients or entry.kind is Kind.BACKWARD or entry.awaits_backward:
            return False
        return (
            self._is_large
            if self._went_backward
            else self._entries[-1] is not entry
            and any(each.kind is Kind.BACKWARD for each in self._entries)
        )

    def _replay(self, entry: Entry) -> None:
        args, kwargs = thaw(entry.arguments, self._resolve)
        site = entry.stack.site()
        callee = entry.callee
        if entry.kind is Kind.COLLECTIVE:
            with private.Quiet():
                self._results[entry] = [each.clone() for each in callee]
            self._tracer.trace.add(_COLLECTIVE, [list(args)], self._results[entry], site)
            return
        if entry.module_state:
            entry.module_state.install(self._weight, self._resolve, self._undoing)
        elif entry.kind is Kind.GRAPH:
            callee = _GraphRunner(callee, self._tracer, site).run
        elif entry.kind is Kind.BACKWARD and not self._before_backward(entry, args[0], site):
            return
        before = self._buffers_of(entry)
        try:
            with entry.environment.applied():
                self._results[entry] = tensors_of(self._call(callee, args, kwargs, site))
        except Unrepeatable:
            raise
        except Exception as error:
            if entry.error is None:
                raise Unrepeatable(f"it raised {type(error).__name__}: {error}") from error
        for place, now in self._buffers_of(entry).items():
            if now is not before.get(place):
                self._traced.note_rebound(before.get(place, now), now, site)

    def _call(self, callee: Any, args: Any, kwargs: Any, site: Site) -> Any:
        frame: FrameType = sys._getframe()
        self._tracer.sites.stand_in(frame, site)
        private.DISPATCH_MODES.add(self._tracer)
        try:
            return callee(*args, **kwargs)
        finally:
            private.DISPATCH_MODES.remove(self._tracer)
            self._tracer.sites.drop_stand_in(frame)

    @staticmethod
    def _buffers_of(entry: Entry) -> dict[tuple[int, str], Any]:
        found = entry.module_state.buffers() if entry.module_state else ()
        return {(id(module), name): now for module, name, _, now in found}

    def _before_backward(self, entry: Entry, roots: Sequence[Any], site: Site) -> bool:
        """Returns whether to make the backward pass."""
        traced = self._traced
        losses = [traced.value_of(self._resolve(each), site) for each in entry.losses]
        traced.results += losses
        if self._is_large and retention.check(losses):
            traced.skipped_backward = True  # its gradients would all be NaN, and say nothing more
            return False
        self._went_backward = True
        nodes = (each.grad_fn for each in roots if getattr(each, "grad_fn", None))
        graph = reachable(nodes, lambda node: (each for each, _ in node.next_functions if each))
        leaves = (node.variable for node in graph if hasattr(node, "variable"))
        for leaf in leaves:
            if id(leaf) not in traced.real:  # one that the program reached by another way
                self._undoing.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad, traced.real[id(leaf)] = None, leaf
                self._weights.append(leaf)
        return True

    def _note_gradient(self, weight: Any, site: Site) -> None:
        if weight.is_leaf and weight.grad is not None:
            value = self._traced.value_of(weight.grad, site)
            self._traced.gradients.append((self._traced.real[id(weight)], value))

    def _drop_gradient(self, weight: Any) -> None:
        self._note_gradient(weight, self._tracer.sites.latest)
        weight.grad = None

    def _resolve(self, item: Any) -> Any:
        if type(item) is Made:
            results = self._results.get(item.entry, ())
            if item.index >= len(results):
                raise Unrepeatable("a call gave other results than in the real run")
            return results[item.index]
        if type(item) is not Held:
            return item
        if item.gradient_of is not None and self._went_backward:
            gradient = self._weight(item.gradient_of).grad
            return item.tensor if gradient is None else gradient
        if item.is_weight and item.requires_grad:
            return self._weight(item.tensor, item)
        if item not in self._copies:
            self._copies[item] = self._stand_in(
                item.tensor, self._value_before(item), item.requires_grad
            )
        return self._copies[item]

    def _value_before(self, held: Held) -> Any:
        before = self._tape.values_before.get(id(held.tensor)) if held.copy is None else held.copy
        if before is not None:
            return before
        if not held.is_stale:
            return held.tensor
        self._traced.notes.append(
            "The step overwrote a tensor that was too large to keep, so the replay began from its "
            "new value."
        )
        if not tensors.measure([held.tensor]).bad:
            return held.tensor
        if not held.is_weight:
            raise Unrepeatable("that value is not finite")
        return held.tensor.detach().nan_to_num(0, 0, 0)

    def _weight(self, real: Any, held: Held | None = None) -> Any:
        real = self._traced.real.get(id(real), real)  # a module that is called twice has ours
        if id(real) not in self._copies:
            value = self._tape.values_before.get(id(real))
            if value is None:
                value = self._value_before(held) if held else real
            weight = self._copies[id(real)] = self._stand_in(real, value, real.requires_grad)
            if weight is not real:
                self._weights.append(weight)
                if self._is_large and weight.requires_grad:
                    weight.register_post_accumulate_grad_hook(self._drop_gradient)
        return self._copies[id(real)]

    def _stand_in(self, real: Any, value: Any, requires_grad: bool) -> Any:
        """A new object on the same memory. A write to it is undone like any other."""
        if not tensors.can_be_copied(real):
            return real
        with private.Quiet(), torch.inference_mode(False):
            made = private.same_kind(real, value, requires_grad)
        self._traced.real[id(made)] = real
        return made
