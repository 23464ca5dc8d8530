"""Looks into the hiding places of eager code, one primitive at a time.

Each primitive is taken as a small program of its own. That serves a comparison as well as a whole
jitted step that a plain function calls.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check.hiding_places import HidingPlace
from graphdbg.backends.jax.check.lookouts import Lookout, Lookouts, Sighting, Sightings
from graphdbg.backends.jax.graph.instructions import Value, holds_floats
from graphdbg.backends.jax.graph.outline import Outline

_DECIDING = frozenset(
    ["approx_top_k", "argmax", "argmin", "convert_element_type", "eq", "ge", "gt", "is_finite",
     "le", "lt", "ne", "sort", "top_k"]
)  # fmt: skip


class _Primitive:
    def __init__(self, equation: Any, are_gradients: Sequence[bool]) -> None:
        inputs = [private.new_variable(each.aval) for each in equation.invars]
        jaxpr = private.PlainJaxpr(inputs, equation.outvars, [equation.replace(invars=inputs)])
        arguments = [("", each.aval) for each in inputs]
        outline = Outline(jaxpr, arguments, [""] * len(equation.outvars), set(), ())
        pairs = zip(outline.arguments, are_gradients, strict=True)
        outline.given_gradients = [Value(each) for each, is_one in pairs if is_one]
        self.lookouts = Lookouts(outline)
        self.gives_gradients = [x.inputs[0] in outline.after_gradients for x in outline.results]


_primitives: weakref.WeakKeyDictionary[Any, dict[Hashable, _Primitive]] = (
    weakref.WeakKeyDictionary()
)
"""By the primitive's first jaxpr, or if it has none, by the primitive."""


def _analysed(equation: Any, are_gradients: tuple[bool, ...], in_a_derivative: bool) -> _Primitive:
    jaxprs = private.jaxprs_in(equation)
    parameters: Any = map(weakref.ref, jaxprs) if jaxprs else equation.params.items()
    key = (*parameters, *(x.aval for x in equation.invars), are_gradients, in_a_derivative)
    known = _primitives.setdefault(jaxprs[0] if jaxprs else equation.primitive, {})
    if key not in known:
        known[key] = _Primitive(equation, are_gradients)
    return known[key]


class EagerLookouts:
    """For one call."""

    def __init__(self) -> None:
        self.of_the_update: set[Any] = set()
        """The variables that hold a loss or a gradient, or are computed from one."""
        self.sightings: dict[HidingPlace, tuple[Any, Sighting]] = {}
        self._pending: tuple[Lookout, Sequence[Any]] | None = None

    def before(self, equation: Any, given: Sequence[Any]) -> None:
        self._pending = None
        transformations = private.name_stack(equation)[1]
        made = [each for each in equation.outvars if holds_floats(each.aval)]
        if "transpose" in transformations:
            self.of_the_update.update(made)
            return
        is_forward = "jvp" in transformations
        flags = tuple(
            not is_forward and not private.is_literal(x) and x in self.of_the_update
            for x in equation.invars
        )
        self.of_the_update.update(
            x for x in made if any(flags) or (is_forward and not x.aval.shape)
        )
        name = equation.primitive.name
        if not (name in _DECIDING or (name == "div" and any(flags)) or private.jaxprs_in(equation)):
            return
        with private.untraced(), private.apart_from_options(private.needs_x64([equation])):
            primitive = _analysed(equation, flags, is_forward)
            pairs = zip(equation.outvars, primitive.gives_gradients, strict=True)
            gradients = [each for each, is_one in pairs if is_one]
            self.of_the_update.update(gradients)
            if primitive.lookouts.places:
                donated = equation.params.get("donated_invars", ())
                lasting = arrays.with_copies(given, [k for k, each in enumerate(donated) if each])
                self._pending = Lookout(primitive.lookouts, given), lasting

    def after(self, equation: Any, made: Sequence[Any]) -> None:
        if self._pending is None:
            return
        (lookout, given), self._pending = self._pending, None
        with private.untraced(), private.apart_from_options(private.needs_x64([equation])):
            lookout.note_results(made)
            for place, sighting in lookout.read(lambda: given).items():
                self.sightings.setdefault(place, (equation, sighting))

    def in_outline(self, outline: Outline) -> Sightings:
        """Each place is found again in the outline of the whole call."""
        ops = {
            (tuple(map(id, x.context.tracebacks)), x.op_type): x for x in reversed(outline.inner)
        }
        found = {}
        for place, (equation, sighting) in self.sightings.items():
            tracebacks = (equation.source_info.traceback, *place.op.context.tracebacks[1:])
            if op := ops.get((tuple(map(id, tracebacks)), place.op.op_type)):
                is_an_input = place.value in place.op.inputs
                value = op.inputs[place.op.inputs.index(place.value) if is_an_input else -1]
                found[place._replace(op=op, value=value)] = sighting
        return found
