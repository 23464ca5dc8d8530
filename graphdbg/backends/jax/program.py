"""What is worked out once for all calls of a jitted function with arguments of the same types."""

import sys
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from graphdbg.backends.execution import Trouble
from graphdbg.backends.jax import private
from graphdbg.backends.jax.check import results, slices
from graphdbg.backends.jax.check.lookouts import Lookouts
from graphdbg.backends.jax.graph import paths
from graphdbg.backends.jax.graph.flatten import CALLBACKS
from graphdbg.backends.jax.graph.instructions import Value, holds_floats
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.graph.tracebacks import frames_on_the_way
from graphdbg.backends.jax.integrations import keras, wrappers
from graphdbg.backends.jax.replay.room import Room, bytes_on_a_device
from graphdbg.backends.jax.replay.saved_call import SavingPlan
from graphdbg.backends.needs import Needs
from graphdbg.backends.shared.arguments import variables_in_reach
from graphdbg.backends.shared.stacks import NotedStack
from graphdbg.model.history import LOSS

Taps = tuple[list[str], Callable[..., Any]]
"""The names of the watched tensors, and the function that computes them."""


class Program:
    def __init__(self, traced: private.TracedFunction, function: Any, leaves: list[Any]) -> None:
        self.traced, self._function = traced, function
        frames = frames_on_the_way(sys._getframe(1))
        self._caller = NotedStack(frames[-1])
        self.wrapper = wrappers.call_in(frames, leaves)
        self.keras_model = keras.running_model()
        equations = list(private.equations_in(traced.jaxpr))
        self.has_x64 = private.needs_x64(equations)
        self._uses_references = any(map(private.uses_references, equations))
        self._closed_over = list(traced.jaxpr.consts) if self._uses_references else []
        types = [*map(private.type_of, self._closed_over), *traced.jaxpr.in_avals]
        self.references = [k for k, each in enumerate(types) if private.is_reference(each)]
        self.donated = [
            k + len(self._closed_over) for k in private.donated_places(traced.parameters)
        ]
        self._sizes, self.room = list(map(bytes_on_a_device, self.given(leaves))), Room()
        self._taps: dict[Hashable, Taps | None] = {}

    def given(self, leaves: list[Any]) -> list[Any]:
        """A value for each of the outline's arguments."""
        first = [*self._closed_over, *self.traced.hoisted]
        return [*first, *leaves] if first else leaves

    @cached_property
    def keras_variables(self) -> dict[int, Any]:
        if self.keras_model is None:
            return {}
        names = list(map(paths.name_of, self.traced.argument_paths))
        return keras.variables_by_place(self.keras_model, names, self.traced.in_tree)

    @cached_property
    def result_names(self) -> list[str]:
        names = paths.leaf_names(self.traced.result_paths, self.traced.out_tree, "result")
        return list(map(self.wrapper.result_name, names)) if self.wrapper else names

    @cached_property
    def fetch_names(self) -> list[str]:
        return [f"{name}:0" for name in self.result_names]

    @cached_property
    def outline(self) -> Outline:
        traced, wrapper = self.traced, self.wrapper
        in_reach = list(variables_in_reach(wrapper.function if wrapper else self._function))
        known = {id(leaf): name for name, leaf in paths.named_leaves(in_reach)}
        names = paths.leaf_names(traced.argument_paths, traced.in_tree, "constant")
        for k, name in (wrapper.names if wrapper else {}).items():
            names[len(traced.hoisted) + k] = name
        for k, variable in self.keras_variables.items():
            names[k] = variable.path
        for k, each in enumerate(traced.hoisted):
            names[k] = known.get(id(each), names[k])
        names[:0] = [known.get(id(each), "constant") for each in self._closed_over]
        states = {*self.donated, *self.references}
        made = [*self.result_names, *(f"{names[k]}/result" for k in self.references)]
        with private.on_our_own(self.has_x64):
            jaxpr = traced.jaxpr
            jaxpr = private.without_references(jaxpr) if self._uses_references else jaxpr
        outline = Outline(jaxpr, names, made, self.has_x64, states, self._caller.stack())
        outline.left_behind = outline.results[len(self.result_names) :]
        outline.names_of_constants = known
        outline.is_of_keras = self.keras_model is not None
        models = keras.models_among([self.keras_model, *(x for _, x in in_reach)])
        outline.layers = keras.layers_by_path(models)
        return outline

    @cached_property
    def has_callbacks(self) -> bool:
        return any(each.op_type in CALLBACKS for each in self.outline.inner)

    @cached_property
    def saving(self) -> SavingPlan:
        return SavingPlan(self.outline, self.traced, self.donated, self._sizes)

    @cached_property
    def scalars(self) -> dict[str, int]:
        """The results that have a history, with their places."""
        outline = self.outline
        loss = None if outline.is_of_keras else outline.loss  # Keras gives a mean over the epoch
        return {
            LOSS if each is loss else Value(each).name: k
            for k, each in enumerate(outline.results)
            if each not in outline.writes and private.is_one_number(each.avals[0])
        }

    @cached_property
    def results_to_check(self) -> list[int]:
        with Trouble():  # the same failure is reported where the outline is needed
            return results.places_to_check(self.outline)
        return [k for k, each in enumerate(self.traced.jaxpr.out_avals) if holds_floats(each)]

    @cached_property
    def lookouts(self) -> Lookouts:
        return Lookouts(self.outline)

    @cached_property
    def screen(self) -> Callable[..., Any]:
        return results.screen_of(self.outline)

    def taps(self, needs: Needs) -> Taps | None:
        """None if only a replay gives the watched tensors."""
        if needs.watch not in self._taps:
            self._taps[needs.watch] = self._make_taps(needs)
        return self._taps[needs.watch]

    def _make_taps(self, needs: Needs) -> Taps | None:
        outline, nodes = self.outline, self.outline.graph.nodes
        every = (*outline.arguments, *outline.constants, *outline.inner, *outline.results)
        watched = [
            x
            for each in every
            for x in each.outputs
            if needs.watches(each.name, x.name, *nodes[each.name].aliases)
        ]
        taps = [x.sources[0] if x.instruction.op_type == "result" else x for x in watched]
        if self.has_callbacks or any(x.instruction.context.owner for x in taps):
            return None
        return [each.name for each in watched], slices.values_of(outline, taps)
