"""What a plain function has run and left, as a program that can be replayed."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check.results import holds_a_fault
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.integrations import keras
from graphdbg.backends.jax.intercept.equation_log import EquationLog, Logged
from graphdbg.backends.jax.replay.runner import Replay


class LoggedProgram:
    def __init__(
        self,
        log: EquationLog,
        returned: Mapping[str, Any],
        left_behind: Sequence[Logged],
        keras_models: Sequence[Any],
    ) -> None:
        self._unknown = [k for k, x in enumerate(returned.values()) if log.variable_of(x) is None]
        self._outputs = [*map(log.atom, returned.values()), *(x for _, x in left_behind)]
        self._names = [*returned, *(f"state/{k}" for k in range(len(left_behind)))]
        self.results = [*returned.values(), *(x for x, _ in left_behind)]
        self._log, self._returned, self._keras_models = copy(log), len(returned), keras_models
        self._had_x64 = private.has_x64()

    def outline(self) -> Outline:
        outputs = list(self._outputs)
        for place in self._unknown:
            if holds_a_fault(self.results[place]):
                outputs[place] = self._source_of(self.results[place]) or outputs[place]
        outline = self._outline_with(outputs, self._names)
        outline.is_eager = True
        outline.layers = keras.layers_by_path(self._keras_models)
        outline.left_behind = outline.results[self._returned :]
        return outline

    def _outline_with(self, outputs: Sequence[Any], names: Sequence[str]) -> Outline:
        jaxpr = private.PlainJaxpr(self._log.formal, outputs, self._log.equations)
        has_x64 = self._had_x64 or private.needs_x64(private.equations_in(jaxpr))
        return Outline(jaxpr, self._log.names, names, has_x64)

    def _source_of(self, value: Any) -> Any:
        """The log does not hear `float(loss)`, so this finds the last array like it."""
        made = (x for each in reversed(self._log.equations) for x in each.outvars)
        alike = [each for each in made if getattr(each.aval, "shape", None) == np.shape(value)]
        outline = self._outline_with(alike, [""] * len(alike))
        replay = Replay(outline, self._log.answers, {}, keeps_all=False)
        with private.on_our_own(outline.has_x64):
            replay.run(self._log.given)
        for variable, result in zip(alike, outline.results, strict=True):
            found = arrays.shown(replay.result(result))
            if found is not None and np.array_equal(found, value, equal_nan=True):
                return variable
        return None
