"""Finds the forward op that a gradient op differentiates."""

import re
from collections.abc import Iterable
from typing import Any

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.model.modules import enclosing
from graphdbg.model.ordering import reachable

_TAPE_SCOPE = "gradient_tape/"
_GRADIENT_SCOPE = re.compile(r"(?:^|/)gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?(?:/|$)")


def forward_of(op: Any, prefix: str, body: tuple[str, Any] | None) -> tuple[str, Any] | None:
    """The forward op and its name. `body` is what `forward_body` gave for the op's own graph.

    For a second derivative too, it is the op that the program itself has made.
    """
    found, seen = _differentiated_by(op, prefix, body), {op}
    while found and found[1] not in seen and found[1].graph is op.graph:
        seen.add(found[1])
        found = _differentiated_by(found[1], prefix, body) or found
    return found


def _differentiated_by(
    op: Any, prefix: str, body: tuple[str, Any] | None
) -> tuple[str, Any] | None:
    if (forward := private.forward_op(op)) is not None:
        return prefix + forward.name, forward
    # A gradient's body is a graph of its own, and only its ops' names lead back.
    if body and (match := _GRADIENT_SCOPE.search(op.name)):
        name, graph = body
        if (forward := _named(graph, match[1])) is not None:
            return f"{name}/{match[1]}", forward
    if _TAPE_SCOPE in op.name and (forward := _taped_body(op) or _taped_forward(op)) is not None:
        return prefix + forward.name, forward
    return None


def _taped_body(op: Any) -> Any:
    """The gradient of a loop or a branch lies in a scope that has the forward one's name."""
    kind = op.type.removeprefix("Stateless")
    scopes = enclosing(op.name.partition(_TAPE_SCOPE)[2]) if kind in ("While", "If", "Case") else ()
    found = filter(None, (_named(op.graph, scope) for scope in scopes))
    return next((each for each in found if each.type.removeprefix("Stateless") == kind), None)


def _taped_forward(op: Any) -> Any:
    """A GradientTape tells only the forward op's scope, but its ops use that op's own tensors."""
    scope = op.name.partition(_TAPE_SCOPE)[2].rpartition("/")[0]

    def is_backward(each: Any) -> bool:
        return _TAPE_SCOPE in each.name

    def own_ops(each: Any) -> list[Any]:  # those just before it, with no gradient flowing in
        made = [tensor.op for tensor in each.inputs if is_backward(tensor.op)]
        return [m for m in made if len(m.inputs) == 1] if each is op else []

    def of_its_formula(each: Any) -> list[Any]:
        return [t.op for t in each.inputs if rule and _rule_of(t.op) == rule]

    def used_by(ops: Iterable[Any]) -> list[Any]:
        return [t for each in ops for t in each.inputs if not is_backward(t.op)]

    rule = _rule_of(op)
    used = used_by(reachable([op], own_ops)) or used_by(reachable([op], of_its_formula))
    near = [each for t in used for each in (*t.consumers(), t.op) if not is_backward(each)]
    in_scope = [each for each in near if scope in (each.name, each.name.rpartition("/")[0])]
    candidates = [each for each in in_scope if each.inputs]
    # Several ops may take one tensor, but the stack tells whose gradient function made this op.
    callers = {(each.filename, each.name) for each in op.traceback or ()} if candidates else ()
    candidates = [x for x in candidates if private.gradient_function(x) in callers] or candidates
    by_name = (each for each in candidates if op.type.startswith(each.type) or each.name == scope)
    uses_result = op.type.endswith("Grad")
    takes_input = (
        each for each in candidates if uses_result or any(t is u for t in each.inputs for u in used)
    )
    return next(by_name, None) or next(takes_input, None) or _named(op.graph, scope)


def _rule_of(op: Any) -> list[str]:
    """The gradient functions of TensorFlow's that made it."""
    return [each.name for each in op.traceback or () if each.filename.endswith("_grad.py")]


def _named(graph: Any, name: str) -> Any:
    try:
        return graph.get_operation_by_name(name)
    except (KeyError, ValueError):
        return None


def forward_body(name: str, op: Any, key: str) -> tuple[str, Any] | None:
    """The name of a forward loop, branch or call, and the graph of one of its bodies."""
    if (function := op_types.functions_of(op.node_def).get(key)) is None:
        return None
    arguments = op.inputs[1:] if op.type in op_types.BRANCHES else op.inputs
    graph = private.function_graph(op.graph, function.name, len(arguments))
    return None if graph is None else (name, graph)
