"""What is worked out once for all calls of a jitted function with arguments of the same types."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from graphdbg.backends.execution import Trouble
from graphdbg.backends.jax import private
from graphdbg.backends.jax.check import evaluation, recovery, screening
from graphdbg.backends.jax.check.lookouts import Lookouts
from graphdbg.backends.jax.graph import paths
from graphdbg.backends.jax.graph.flatten import CALLBACKS
from graphdbg.backends.jax.graph.instructions import Value, holds_floats
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.graph.tracebacks import calling_frame
from graphdbg.backends.jax.integrations import keras
from graphdbg.backends.jax.replay.saved_call import SavingPlan
from graphdbg.backends.needs import Needs
from graphdbg.backends.shared.arguments import variables_in_reach
from graphdbg.backends.shared.stacks import NotedStack
from graphdbg.model.history import LOSS

Taps = tuple[list[str], Callable[..., Any]]
"""The names of the watched tensors, and the function that computes them."""


class Program:
    def __init__(self, traced: private.TracedFunction, function: Any) -> None:
        self.traced, self._function = traced, function
        self._caller = NotedStack(calling_frame())
        self.keras_model = keras.running_model()
        equations = list(private.equations_in(traced.jaxpr))
        self.has_x64 = private.needs_x64(equations)
        self.has_callbacks = any(x.primitive.name in CALLBACKS for x in equations)
        self._uses_references = any(map(private.uses_references, equations))
        self.has_effects = (
            self.has_callbacks or self._uses_references or private.has_effects(traced.jaxpr)
        )
        self._closed_over = list(traced.jaxpr.consts) if self._uses_references else []
        types = [*map(private.type_of, self._closed_over), *traced.jaxpr.in_avals]
        self.references = [k for k, each in enumerate(types) if private.is_reference(each)]
        self.donated = [k for k, each in enumerate(traced.donated, len(self._closed_over)) if each]
        self._is_tested_by_caller = recovery.loop_tests_for_nans(calling_frame())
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
        return paths.leaf_names(self.traced.result_paths, self.traced.out_tree, "result")

    @cached_property
    def fetch_names(self) -> list[str]:
        return [f"{name}:0" for name in self.result_names]

    @cached_property
    def outline(self) -> Outline:
        traced, in_reach = self.traced, list(variables_in_reach(self._function))
        known = {id(leaf): name for name, leaf in paths.named_leaves(in_reach)}
        names = paths.leaf_names(traced.argument_paths, traced.in_tree, "constant")
        for k, variable in self.keras_variables.items():
            names[k] = variable.path
        for k, each in enumerate(traced.hoisted):
            names[k] = known.get(id(each), names[k])
        names[:0] = [known.get(id(each), "constant") for each in self._closed_over]
        states = {*self.donated, *self.references}
        results = [*self.result_names, *(f"{names[k]}/result" for k in self.references)]
        with private.on_our_own(self.has_x64):
            jaxpr = traced.jaxpr
            jaxpr = private.without_references(jaxpr) if self._uses_references else jaxpr
            arguments = list(zip(names, jaxpr.in_avals, strict=True))
            outline = Outline(jaxpr, arguments, results, states, self._caller.stack())
        outline.names_of_constants = known
        outline.is_of_keras = self.keras_model is not None
        models = keras.models_among([self.keras_model, *(x for _, x in in_reach)])
        outline.layers = keras.layers_by_path(models)
        return outline

    @cached_property
    def saving(self) -> SavingPlan:
        return SavingPlan(self.outline, self.donated, self.references)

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
            return screening.results_to_check(self.outline)
        return [k for k, each in enumerate(self.traced.jaxpr.out_avals) if holds_floats(each)]

    @cached_property
    def lookouts(self) -> Lookouts:
        return Lookouts(self.outline)

    @cached_property
    def may_recover(self) -> bool:
        """Whether it trains, and leaves it to the loop around it to deal with a NaN."""
        trains = self._is_tested_by_caller and self.outline.has_gradients
        return trains and not self.lookouts.has_purposes

    @cached_property
    def screen(self) -> Callable[..., Any]:
        return evaluation.inside(self.outline, screening.telling(self.outline))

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
        return [each.name for each in watched], evaluation.inside(outline, {}, taps)
