"""Reverse-mode differentiation that adds its work to the graph as named nodes."""

from collections import defaultdict
from typing import Any

from graphdbg.mini.arrays import ones_like
from graphdbg.mini.graph import Operation, Tensor, ancestors, flatten, graph_of, name_scope
from graphdbg.mini.math import add_n
from graphdbg.mini.op_type import convert_to_tensor
from graphdbg.mini.operand import Operand


def gradients(ys: Any, xs: Any, grad_ys: Any = None, name: str = "gradients") -> list[Any]:
    """The derivative of the sum of `ys` by each of `xs`; None where `ys` do not depend on one."""
    ys, xs = list(flatten([ys])), list(flatten([xs]))
    for item in ys + xs:
        if not isinstance(item, Operand):
            raise TypeError(f"gradients are taken of and by tensors, not {item!r:.80}")
    if not isinstance(grad_ys, list | tuple):
        grad_ys = [None] * len(ys) if grad_ys is None else [grad_ys]
    if len(grad_ys) != len(ys):
        raise ValueError(f"got {len(grad_ys)} grad_ys for {len(ys)} ys")

    graph = graph_of(ys + xs)
    order = ancestors(y.op for y in ys)
    varying = {x.op for x in xs if x.dtype.is_floating}
    for op in order:
        if _has_varying_input(op, varying) and op.outputs and op.outputs[0].dtype.is_floating:
            varying.add(op)

    terms: dict[Operation, list[Tensor]] = defaultdict(list)
    totals: dict[Operation, Tensor] = {}
    with name_scope(name, values=ys):
        for index, (y, seed) in enumerate(zip(ys, grad_ys, strict=True)):
            if y.op in varying:
                label = f"grad_ys_{index}"
                with graph.scope.override(forward_op=y.op):
                    first = ones_like(y, name=label) if seed is None else seed
                    terms[y.op].append(convert_to_tensor(first, y.dtype, label))
        for op in reversed(order):
            if op not in terms:
                continue
            with graph.scope.override(forward_op=op):
                totals[op] = terms[op][0] if len(terms[op]) == 1 else add_n(terms[op])
                if _has_varying_input(op, varying):
                    for tensor, term in zip(op.inputs, _backward(op, totals[op]), strict=False):
                        if term is not None and tensor.op in varying:
                            term.set_shape(tensor.shape)
                            terms[tensor.op].append(term)
    return [totals.get(x.op) for x in xs]


def _has_varying_input(op: Operation, varying: set[Operation]) -> bool:
    return any(tensor.op in varying for tensor in op.inputs)


def _backward(op: Operation, grad: Tensor) -> list[Tensor | None]:
    if op.op_type.gradient is None:
        raise LookupError(f"{op.name} ({op.type}) has no gradient; wrap it in stop_gradient()")
    with name_scope(f"{op.name}_grad"):
        return list(flatten([op.op_type.gradient(grad, op.outputs[0], *op.inputs, **op.attrs)]))
