"""What is worked out once for all calls of a jitted function with arguments of the same types."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from graphdbg.backends.jax import private
from graphdbg.backends.jax.check import loss_scaler, probes, screening
from graphdbg.backends.jax.graph import paths
from graphdbg.backends.jax.graph.flatten import CALLBACKS
from graphdbg.backends.jax.graph.instructions import Value, holds_floats
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.graph.tracebacks import calling_frame
from graphdbg.backends.jax.integrations import keras
from graphdbg.backends.modes import Mode
from graphdbg.backends.protocol import Trouble
from graphdbg.backends.shared.arguments import variables_in_reach
from graphdbg.backends.shared.stacks import NotedStack
from graphdbg.model.history import LOSS

_PATIENCE_SECONDS = 0.1


class Program:
    def __init__(self, traced: private.Traced, function: Any) -> None:
        self.traced, self._function = traced, function
        self.has_x64 = private.has_x64()
        self._caller = NotedStack(calling_frame())
        self._keras_model = keras.running_model()
        self.has_effects = private.has_effects(traced.jaxpr)
        equations = list(private.equations_in(traced.jaxpr))
        self.has_callbacks = any(x.primitive.name in CALLBACKS for x in equations)
        self._uses_references = any(private.uses_references(each) for each in equations)
        self._closed_over = list(traced.jaxpr.consts) if self._uses_references else []
        types = [*map(private.type_of, self._closed_over), *traced.jaxpr.in_avals]
        self.references = [k for k, each in enumerate(types) if private.is_reference(each)]
        self.may_wait = not (self.has_effects or self.has_callbacks or self._uses_references)
        """Whether a call's check may be read after the next call."""
        self.patience = _PATIENCE_SECONDS
        """How much longer the host may wait in all, to check calls at once."""
        self.donated = [k for k, each in enumerate(traced.donated, len(self._closed_over)) if each]
        self.previous: Any = None
        self.suspected: Callable[[], Any] | None = None
        """The arguments of the last call whose check has found something."""
        self.calls = 0
        self._taps: dict[Hashable, Any] = {}

    @property
    def is_of_keras(self) -> bool:
        return self._keras_model is not None

    def given(self, leaves: list[Any]) -> list[Any]:
        """A value for each of the outline's arguments."""
        first = [*self._closed_over, *self.traced.hoisted]
        return [*first, *leaves] if first else leaves

    def give_back_weights(self) -> None:
        """After a report. Keras has donated its own, and would be left with none."""
        if self.suspected and self._keras_variables:
            with Trouble(), private.on_our_own(self.has_x64):
                values = self.suspected()
                for k, variable in self._keras_variables.items():
                    variable.assign(values[k])
                private.forget_keras_state(self._keras_model)

    @cached_property
    def _keras_variables(self) -> dict[int, Any]:
        if not self.is_of_keras:
            return {}
        names = list(map(paths.name_of, self.traced.argument_paths))
        return keras.variables_by_place(self._keras_model, names, self.traced.in_tree)

    @cached_property
    def result_names(self) -> list[str]:
        return paths.leaf_names(self.traced.result_paths, self.traced.out_tree, "result")

    @cached_property
    def fetch_names(self) -> list[str]:
        return [f"{name}:0" for name in self.result_names]

    @cached_property
    def outline(self) -> Outline:
        traced, in_reach = self.traced, list(variables_in_reach(self._function))
        known = {id(leaf): name for name, leaf in paths.named_leaves(in_reach)}
        names = paths.leaf_names(traced.argument_paths, traced.in_tree, "constant")
        states = {k for k, each in enumerate(traced.donated) if each}
        for k, variable in self._keras_variables.items():
            names[k] = variable.path
        for k, each in enumerate(traced.hoisted):
            names[k] = known.get(id(each), names[k])
        names[:0] = [known.get(id(each), "constant") for each in self._closed_over]
        states = {k + len(self._closed_over) for k in states} | set(self.references)
        results = [*self.result_names, *(f"{names[k]}/result" for k in self.references)]
        with private.on_our_own(self.has_x64):
            jaxpr = traced.jaxpr
            jaxpr = private.without_references(jaxpr) if self._uses_references else jaxpr
            arguments = list(zip(names, jaxpr.in_avals, strict=True))
            outline = Outline(jaxpr, arguments, results, states, self._caller.stack())
        outline.names_of_constants = known
        models = keras.models_among([self._keras_model, *(x for _, x in in_reach)])
        outline.layers = keras.layers_by_path(models)
        return outline

    @cached_property
    def scalars(self) -> dict[str, int]:
        """The results that have a history, with their places."""
        outline = self.outline
        loss = None if self.is_of_keras else outline.loss  # Keras gives a mean over the epoch
        return {
            LOSS if each is loss else Value(each).name: k
            for k, each in enumerate(outline.results)
            if each not in outline.writes and private.is_one_number(each.avals[0])
        }

    @cached_property
    def results_to_check(self) -> list[int]:
        with Trouble():  # the same failure is reported where the outline is needed
            return screening.results_to_check(self.outline)
        return [k for k, each in enumerate(self.traced.jaxpr.out_avals) if holds_floats(each)]

    def verdict_on(self, results: list[Any]) -> Any:
        """Starts their check. None if that would wait for other processes, so the host makes it."""
        values = list(map(results.__getitem__, self.results_to_check))
        if not values or not private.is_on_own_devices(values[0]):
            return None
        return probes.of_arrays(*values)

    @cached_property
    def scaler(self) -> loss_scaler.Scaler | None:
        return loss_scaler.scaler_in(self.outline)

    @cached_property
    def hiding_places(self) -> dict[Value, probes.Probe]:
        found = screening.lookouts(self.outline)
        return found if found and self.outline.graph else {}  # the graph gives them their names

    @cached_property
    def lookouts(self) -> Callable[..., Any] | None:
        found = self.hiding_places
        return probes.inside(self.outline, found) if found else None

    @cached_property
    def screen(self) -> Callable[..., Any]:
        return probes.inside(self.outline, screening.telling(self.outline))

    def taps(self, mode: Mode) -> tuple[list[str], Callable[..., Any]] | None:
        """For the watched tensors. None if only a replay gives them."""
        if mode.watch not in self._taps:
            outline, nodes = self.outline, self.outline.graph.nodes
            every = (*outline.arguments, *outline.constants, *outline.inner, *outline.results)
            watched = [
                x
                for each in every
                for x in each.outputs
                if mode.watches(each.name, x.name, *nodes[each.name].aliases)
            ]
            taps = [
                x.instruction.inputs[0] if x.instruction.op_type == "result" else x for x in watched
            ]
            needs_a_replay = self.has_callbacks or any(x.instruction.context.owner for x in taps)
            found = [each.name for each in watched], probes.inside(outline, {}, taps)
            self._taps[mode.watch] = None if needs_a_replay else found
        return self._taps[mode.watch]  # type: ignore[no-any-return]
