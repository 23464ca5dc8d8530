"""What a plain function has run and left, as a program that can be replayed."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.integrations import keras
from graphdbg.backends.jax.intercept.equation_log import EquationLog, Logged
from graphdbg.backends.jax.replay.runner import Replay


class LoggedCall:
    def __init__(
        self,
        log: EquationLog,
        returned: Mapping[str, Any],
        left_behind: Sequence[Logged],
        passed: Collection[str],
        keras_models: Sequence[Any],
    ) -> None:
        """`passed` names the arguments that the function was called with."""
        self._on_the_host = [
            k
            for k, each in enumerate(returned.values())
            if not isinstance(each, jax.Array) and log.variable_of(each) is None
        ]
        self._outputs = [*map(log.atom, returned.values()), *(x for _, x in left_behind)]
        self.names = [*returned, *(f"state/{k}" for k in range(len(left_behind)))]
        self.results = [*returned.values(), *(x for x, _ in left_behind)]
        self.returned_count = len(returned)
        self.equations, self.given, self.answers = log.equations, log.given, log.answers
        self._formal, self._argument_names = log.formal, log.names
        self._passed, self._keras_models = passed, keras_models
        self._has_x64 = private.has_x64()

    @cached_property
    def has_x64(self) -> bool:
        jaxpr = private.PlainJaxpr((), (), self.equations)
        return self._has_x64 or private.uses_64_bits(private.equations_in(jaxpr))

    def move_to_the_host(self) -> None:
        """For a replay after the next call, which may donate these arrays."""
        self.given = [None if arrays.is_gone(x) else arrays.on_host(x) for x in self.given]
        self.results = list(map(arrays.on_host, self.results))

    @cached_property
    def outline(self) -> Outline:
        with private.on_our_own(self.has_x64):
            outputs = list(self._outputs)
            for place in self._on_the_host:
                if not arrays.is_finite(self.results[place]):
                    outputs[place] = self._source_of(self.results[place]) or outputs[place]
            outline = self._outline_with(outputs, self.names)
        outline.layers = keras.layers_by_path(self._keras_models)
        outline.left_behind = outline.results[self.returned_count :]
        outline.not_passed = [each for each in outline.arguments if each.name not in self._passed]
        return outline

    def _outline_with(self, outputs: Sequence[Any], names: Sequence[str]) -> Outline:
        jaxpr = private.PlainJaxpr(self._formal, outputs, self.equations)
        arguments = [(x, y.aval) for x, y in zip(self._argument_names, self._formal, strict=True)]
        return Outline(jaxpr, arguments, names, set(), ())

    def _source_of(self, value: Any) -> Any:
        """The log does not hear `float(loss)`, so this finds the last array like it."""
        made = (x for each in reversed(self.equations) for x in each.outvars)
        alike = [each for each in made if getattr(each.aval, "shape", None) == np.shape(value)]
        outline = self._outline_with(alike, [""] * len(alike))
        replay = Replay(outline, self.answers, {}, keeps_all=False)
        replay.run(self.given)
        for variable, result in zip(alike, outline.results, strict=True):
            found = arrays.shown(replay.result(result))
            if found is not None and np.array_equal(found, value, equal_nan=True):
                return variable
        return None
