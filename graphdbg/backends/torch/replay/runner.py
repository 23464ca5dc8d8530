"""Makes a call log's calls again under the tracer, and leaves the program as it was."""

import random
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from graphdbg.backends.torch import errors, measuring, private, tensors
from graphdbg.backends.torch.check.findings import Question
from graphdbg.backends.torch.intercept.call_log.arguments import Unrepeatable, thaw
from graphdbg.backends.torch.intercept.call_log.entries import (
    CallKind,
    Entry,
    External,
    Produced,
    is_compiled,
    results_of,
)
from graphdbg.backends.torch.intercept.call_log.environment import EAGER, RandomState, saved_state
from graphdbg.backends.torch.intercept.call_log.log import CallLog
from graphdbg.backends.torch.ops import UNTRACED
from graphdbg.backends.torch.replay.generators import generators_in_reach
from graphdbg.backends.torch.replay.replay_tracer import GraphRunner, Replacement, ReplayTracer
from graphdbg.backends.torch.replay.trace import retention
from graphdbg.backends.torch.replay.trace.events import Trace
from graphdbg.backends.torch.replay.trace.schemas import Operator
from graphdbg.backends.torch.replay.trace.sites import OpSite
from graphdbg.backends.torch.replay.trace.traced import Traced
from graphdbg.backends.torch.replay.trace.versions import Value
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.ordering import reachable

LARGE_WEIGHTS_BYTES = 1 << 26
_AS_COMPILED = Operator("as_compiled", UNTRACED, arguments=("self",), written=(0,))
_OTHER_NUMBERS = (
    "Compiled code drew random numbers. Its results here are the real ones, but the values inside "
    "it are from other draws."
)
_OTHER_MASKS = (
    "cuDNN keeps the random state of an RNN's dropout to itself, so the replay dropped other "
    "elements. With `trace=True` (or `--trace`), the real values are kept."
)


class FarEnough(Unrepeatable):
    """The replay has given all that was asked of it."""


class Manner(NamedTuple):
    injections: Sequence[Replacement] = ()
    as_compiled: bool = False
    """Compiled code ran compiled in the real step."""
    keeps_gradients: bool = False
    """Even those of a large model."""
    leaves_gradients_alone: bool = False
    """What the program did to them, such as cleaning them, is left out."""
    poisons: bool = False
    """New memory is filled with NaN, which shows where it is read unset."""
    spares_the_loss: bool = False
    """What it is folded from stays, whatever the budget, so that it can be split by sample."""
    spares_weights: bool = False
    """They and their gradients stay too."""
    is_frugal: bool = False
    """The device has next to no room, so whatever is kept goes to the host at once."""
    on_the_cpu: bool = False
    is_for_a_probe: bool = False
    """It ends at the loss, and takes no statistics of the values that it drops."""
    before_op: Callable[[Trace, Sequence[Any]], None] | None = None
    """It is given the trace, whose last event is the op, and the op's arguments. To end the
    replay there, it raises `FarEnough`."""


class Replay:
    """New leaves stand in for the weights, so no real gradient or gradient hook is touched."""

    def __init__(self, log: CallLog, entries: Sequence[Entry], manner: Manner) -> None:
        self._manner = manner
        self._log, self._entries = log, entries
        size = sum(each.nbytes for each in log.weights() if tensors.is_readable(each))
        self._is_large = (
            size > LARGE_WEIGHTS_BYTES or manner.is_frugal
        ) and not manner.keeps_gradients
        self._tracer = ReplayTracer(manner)
        if manner.is_frugal:
            self._tracer.retention.most_bytes_held = 0
            self._tracer.retention.keeps_on_the_host = True
        self._tracer.retention.keeps_what_fits = manner.spares_the_loss
        self._tracer.retention.spares_weights = manner.spares_weights
        self._traced = Traced(self._tracer)
        self._undoing = ExitStack()
        self._results: dict[Entry, list[Any]] = {}
        self._copies: dict[object, Any] = {}
        """By External, and by the id of a weight."""
        self._weights: list[Any] = []
        self._went_backward = False

    def run(
        self,
        feeds: Sequence[External],
        wanted: Sequence[Produced | External],
        site: OpSite,
        asked: Sequence[Question],
    ) -> Traced:
        """`wanted` are the step's results. `site` is where it was called from."""
        traced, memory = self._traced, self._tracer.trace.memory
        last_use = {made.entry: entry for entry in self._entries for made in entry.sources}
        losses = [loss for entry in self._entries for loss in entry.losses]
        kept = {
            each.entry
            for each in (*wanted, *losses, *(x.slot for x in asked))
            if isinstance(each, Produced)
        }
        with self._undoing as undoing, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real run has given them
            with private.Quiet():
                undoing.callback(RandomState(with_others=False).restore)
            for generator in (random, np.random, *generators_in_reach(self._entries)):
                undoing.callback(saved_state(generator))
            undoing.callback(self._tracer.undo_writes)
            undoing.callback(self._results.clear)
            try:
                for held in feeds:
                    memory.read(self._resolve(held), site)
                for entry in self._entries:
                    if not self._is_left_out(entry):
                        self._replay(entry)
                    for made in entry.sources:
                        if last_use[made.entry] is entry and made.entry not in kept:
                            self._results.pop(made.entry, None)
            except FarEnough:
                pass
            except Unrepeatable as reason:
                if self._manner.is_for_a_probe:
                    raise GraphdbgError(f"a step cannot be repeated: {reason}") from None
                traced.notes.append(f"The replay stopped early: {reason}.")
            available = (x for x in wanted if isinstance(x, External) or x.entry in self._results)
            self._note_results(available, site)
            for each in asked:
                if isinstance(each.slot, Produced) and each.slot.entry in self._results:
                    traced.note_question(
                        traced.value_of(self._resolve(each.slot), site), each.stack
                    )
            for weight in self._weights:
                self._note_gradient(weight, site)
            for held in (each for each in self._log.held if each.follows_weights):
                if held in self._copies:  # it may have been assigned through `.data`
                    traced.note_rebound(self._copies[held], self._copies[held], site)
            traced.note_state(self._weights, site, self._log.is_scratch)
        if self._tracer.has_other_masks:
            traced.notes.append(_OTHER_MASKS)
        traced.has_allocated = self._tracer.has_allocated
        if self._tracer.trouble:
            raise self._tracer.trouble
        return traced

    def _note_results(self, slots: Iterable[Any], site: OpSite) -> list[Value]:
        found = [(each, self._traced.value_of(self._resolve(each), site)) for each in slots]
        self._traced.by_slot.update(found)
        self._traced.results += (values := [value for _, value in found])
        return values

    def _is_left_out(self, entry: Entry) -> bool:
        """What was done to the last step's gradients, or to a large model's, which are not kept."""
        if not entry.from_gradients or entry.kind is CallKind.BACKWARD or entry.awaits_backward:
            return False
        if self._went_backward:
            return self._is_large or self._manner.leaves_gradients_alone
        return any(each.kind is CallKind.BACKWARD for each in self._entries)

    def _replay(self, entry: Entry) -> None:
        args, kwargs = thaw((entry.args, entry.kwargs), self._resolve)
        site = entry.stack.site()
        callee = entry.callee
        if entry.kind is CallKind.UNREPEATABLE:
            operator, real = callee
            with private.Quiet():
                self._results[entry] = [each.clone() for each in real]
            self._tracer.trace.add(operator, [list(args)], self._results[entry], site)
            return
        if entry.snapshot:
            entry.snapshot.install(self._weight, self._resolve, self._undoing)
            for made in (each for each in entry.sources if each.feed):
                self._traced.feeds[self._traced.value_of(self._resolve(made), site)] = made.feed
        elif entry.kind is CallKind.GRAPH:
            callee = GraphRunner(callee.graph, self._tracer, site).run
        elif entry.kind is CallKind.BACKWARD and not self._before_backward(entry, args[0], site):
            return
        before = self._buffers_of(entry)
        try:
            with entry.environment.applied():
                self._results[entry] = results_of(entry, self._call(callee, args, kwargs, site))
            if self._manner.as_compiled and is_compiled(entry) and _has_drawn(entry):
                self._take_compiled_results(entry, site)
        except Unrepeatable:
            raise
        except Exception as error:
            if errors.is_out_of_memory(error) and not entry.has_raised:
                raise
            if not entry.has_raised:
                raise Unrepeatable(f"it raised {type(error).__name__}: {error}") from error
        for place, now in self._buffers_of(entry).items():
            if now is not before.get(place):
                self._traced.note_rebound(before.get(place, now), now, site)

    def _take_compiled_results(self, entry: Entry, site: OpSite) -> None:
        """Inductor draws other random numbers than eager code, but it does repeat its own."""

        def fresh(item: Any) -> Any:
            is_tensor = isinstance(item, Produced | External)
            if not is_tensor or (isinstance(item, External) and item.is_weight):
                return item.tensor if is_tensor else item
            tensor = self._resolve(item)
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)

        args, kwargs = thaw((entry.args, entry.kwargs), fresh)
        with ExitStack() as undoing, entry.environment.applied():
            if entry.snapshot:
                real = self._traced.real
                entry.snapshot.install(lambda x: real.get(id(x), x), fresh, undoing)
            result = getattr(entry.callee, "compiled", entry.callee)(*args, **kwargs)
            results = results_of(entry, result)
        self._traced.notes.append(_OTHER_NUMBERS)
        trace = self._tracer.trace
        with private.Quiet():
            for eager, compiled in zip(self._results[entry], results, strict=True):
                event = trace.before(_AS_COMPILED, [eager], site, (None, -1))
                eager.data.copy_(compiled)
                trace.after(event, [eager], None)
                if retention.check(event.outputs) and not retention.check(event.arguments):
                    self._traced.only_when_compiled += event.outputs

    def _call(self, callee: Any, args: Any, kwargs: Any, site: OpSite) -> Any:
        self._tracer.sites.stand_in(sys._getframe(), site)
        private.DISPATCH_MODES.add(self._tracer)
        try:
            with EAGER:
                return callee(*args, **kwargs)
        finally:
            private.DISPATCH_MODES.remove(self._tracer)
            self._tracer.sites.drop_stand_in(sys._getframe())

    @staticmethod
    def _buffers_of(entry: Entry) -> dict[tuple[int, str], Any]:
        found = entry.snapshot.buffers() if entry.snapshot else ()
        return {(id(module), name): now for module, name, _, now in found}

    def _before_backward(self, entry: Entry, roots: Sequence[Any], site: OpSite) -> bool:
        """Returns whether to make the backward pass."""
        traced = self._traced
        losses = self._note_results(entry.losses, site)
        traced.losses += losses
        if self._manner.spares_the_loss:
            self._tracer.retention.spare_terms_of(losses)
        if self._manner.is_for_a_probe:
            return False
        if self._is_large and retention.check(losses):
            return False  # its gradients would all be NaN, and say nothing more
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

    def _note_gradient(self, weight: Any, site: OpSite) -> None:
        if weight.is_leaf and weight.grad is not None:
            value = self._traced.value_of(weight.grad, site)
            self._traced.gradients.append((self._traced.real[id(weight)], value))

    def _take_gradient(self, weight: Any) -> None:
        site = self._tracer.sites.latest
        if self._manner.spares_weights:
            self._tracer.retention.spare([self._traced.value_of(weight.grad, site)])
        if self._is_large:
            self._note_gradient(weight, site)
            weight.grad = None

    def _resolve(self, item: Any) -> Any:
        if type(item) is Produced:
            results = self._results.get(item.entry, ())
            if item.index >= len(results):
                raise Unrepeatable("a call gave other results than in the real run")
            self._note_name(item, results[item.index])
            return self._as_weight(results[item.index], item.tensor())
        if type(item) is not External:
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

    def _note_name(self, slot: Produced, made: Any) -> None:
        """The program may have a name for a weight or a constant that the step has made."""
        entry, called = slot.entry, self._traced.called
        is_a_literal = not (entry.sources or entry.held or entry.snapshot)
        if (is_a_literal or (made.is_leaf and made.requires_grad)) and slot not in called:
            memory = self._tracer.trace.memory
            called[slot] = memory.read(made, entry.stack.site(), uses_contents=False)

    def _as_weight(self, made: Any, real: Any) -> Any:
        """A leaf that the step has made itself stands for the program's, like any other weight."""
        is_a_weight = real is not None and real.is_leaf and real.requires_grad
        if is_a_weight and made.is_leaf and made.requires_grad and id(real) not in self._copies:
            self._copies[id(real)], self._traced.real[id(made)] = made, real
            self._weights.append(made)
        return made

    def _value_before(self, held: External) -> Any:
        before = self._log.values_before.get(id(held.tensor)) if held.copy is None else held.copy
        if before is not None:
            return before
        if held.was_lazy and held.is_stale:  # it had no value, so a fault in it is the step's
            return held.tensor.detach().nan_to_num(0, 0, 0)
        if not held.is_stale:
            return held.tensor
        self._traced.notes.append(
            "The step overwrote a tensor that was too large to keep, so the replay began from its "
            "new value."
        )
        if not measuring.measure([held.tensor]).bad:
            return held.tensor
        if not (held.is_weight or held.follows_weights):
            raise Unrepeatable("that value is not finite")
        return held.tensor.detach().nan_to_num(0, 0, 0)

    def _weight(self, real: Any, held: External | None = None) -> Any:
        real = self._traced.real.get(id(real), real)  # a module that is called twice has ours
        if id(real) not in self._copies:
            value = self._log.values_before.get(id(real))
            if value is None:
                value = self._value_before(held) if held else real
            weight = self._copies[id(real)] = self._stand_in(real, value, real.requires_grad)
            if weight is not real:
                self._weights.append(weight)
                if weight.requires_grad and (self._is_large or self._manner.spares_weights):
                    # Left in place, it would close a cycle that no collector can see.
                    hook = weight.register_post_accumulate_grad_hook(self._take_gradient)
                    self._undoing.callback(hook.remove)
        return self._copies[id(real)]

    def _stand_in(self, real: Any, value: Any, requires_grad: bool) -> Any:
        """A new object on the same memory. A write to it is undone like any other."""
        is_odd = not (tensors.is_readable(value) or tensors.wraps_others(type(value)))
        if torch.nn.parameter.is_lazy(value) or not (is_odd or tensors.can_be_copied(value)):
            return real
        with private.Quiet(), torch.inference_mode(False):
            if self._manner.on_the_cpu or value.device != real.device:  # a copy may be on the host
                value = value.detach().to("cpu" if self._manner.on_the_cpu else real.device)
            if is_odd:  # a write to a sparse tensor, say, could not be undone
                made = value.detach().clone().requires_grad_(requires_grad)
            else:
                made = private.same_kind(real, value, requires_grad)
        self._traced.real[id(made)] = real
        return made


def _has_drawn(entry: Entry) -> bool:
    return bool(entry.environment.random and entry.environment.random.has_moved())
