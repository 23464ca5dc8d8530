"""Looks into the hiding places of eager code, by taking each primitive as a program of its own.

That serves a comparison as well as a whole jitted step that a plain function calls.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from graphdbg.backends.jax import private
from graphdbg.backends.jax.check.hiding_places import HidingPlace
from graphdbg.backends.jax.check.lookouts import Lookouts, Say, Sighting
from graphdbg.backends.jax.graph.instructions import Value, holds_floats
from graphdbg.backends.jax.graph.outline import Outline

_DECIDING = frozenset(
    ["approx_top_k", "argmax", "argmin", "convert_element_type", "eq", "ge", "gt", "is_finite",
     "le", "lt", "ne", "sort", "top_k"]
)  # fmt: skip
_Analysis = tuple[Lookouts, list[bool]]
"""The truth values tell which of the primitive's results are computed from gradients."""
_known: weakref.WeakKeyDictionary[Any, dict[Hashable, _Analysis]] = weakref.WeakKeyDictionary()
"""By the primitive's first jaxpr, or if it has none, by the primitive."""


def _analysis(equation: Any, are_gradients: tuple[bool, ...], is_forward: bool) -> _Analysis:
    jaxprs = private.jaxprs_in(equation)
    parameters: Any = map(weakref.ref, jaxprs) if jaxprs else equation.params.items()
    key = (*parameters, *(x.aval for x in equation.invars), are_gradients, is_forward)
    known = _known.setdefault(jaxprs[0] if jaxprs else equation.primitive, {})
    if key not in known:
        inputs = [private.new_variable(each.aval) for each in equation.invars]
        jaxpr = private.PlainJaxpr(inputs, equation.outvars, [equation.replace(invars=inputs)])
        names = ["argument"] * len(inputs), ["result"] * len(equation.outvars)
        outline = Outline(jaxpr, *names, private.has_x64())
        pairs = zip(outline.arguments, are_gradients, strict=True)
        outline.given_gradients = [Value(each) for each, is_one in pairs if is_one]
        gives_gradients = [x.inputs[0] in outline.after_gradients for x in outline.results]
        known[key] = Lookouts(outline), gives_gradients
    return known[key]


class EagerLookouts:
    """For one call."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self.forget()

    def forget(self) -> None:
        self.of_the_update: set[Any] = set()
        """The variables that hold a loss or a gradient, or are computed from one."""
        self.sightings: dict[HidingPlace, Sighting] = {}

    def look_at(self, equation: Any, given: Sequence[Any], made: Sequence[Any]) -> None:
        transformations = private.name_stack(equation)[1]
        floats = [each for each in equation.outvars if holds_floats(each.aval)]
        if "transpose" in transformations:
            self.of_the_update.update(floats)
            return
        is_forward = "jvp" in transformations
        flags = tuple(
            not is_forward and not private.is_literal(x) and x in self.of_the_update
            for x in equation.invars
        )
        self.of_the_update.update(
            x for x in floats if any(flags) or (is_forward and not x.aval.shape)
        )
        name = equation.primitive.name
        if not (name in _DECIDING or (name == "div" and any(flags)) or private.jaxprs_in(equation)):
            return
        with private.untraced(), private.apart_from_options(private.needs_x64([equation])):
            lookouts, gives_gradients = _analysis(equation, flags, is_forward)
            pairs = zip(equation.outvars, gives_gradients, strict=True)
            self.of_the_update.update(each for each, is_one in pairs if is_one)
            pending = lookouts.after(lookouts.before(given, self._say), made)
            self.sightings |= {x.place: x for x in lookouts.read(pending, lambda: given, self._say)}
