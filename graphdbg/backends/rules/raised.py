"""How an error that no op raised appears in a run: as a last node, at the line that raised it."""

from collections.abc import Sequence
from dataclasses import replace

from graphdbg.backends.shared.stacks import graph_with_sources, stack_at
from graphdbg.model.graph import Kind, Node
from graphdbg.model.run import Failure, Run, names_a_fault

RAISE = "(raise)"


def _is_constant(run: Run, name: str) -> bool:
    """As the infinity is that `isfinite` compares with."""
    return run.graph.nodes[name].kind is Kind.CONSTANT


def with_raise(run: Run, error: BaseException, tested: Sequence[str] | None = None) -> Run:
    """`tested` names the tensors that the program looked at before it raised, if that is known.

    Otherwise an assertion, or a message that speaks of a NaN, is taken to mean the last bad tensor.
    """
    message = run.error.message if run.error else str(error)
    if tested is None:
        is_about_a_fault = isinstance(error, AssertionError) or names_a_fault(message)
        records = (run.records[order] for order in run.non_finite)
        bad = [x.tensor_name for x in records if x.shape or not _is_constant(run, x.node_name)]
        tested = bad[-1:] if is_about_a_fault else []
    node = Node(RAISE, "Python", tuple(tested), stack=stack_at(error))
    graph = graph_with_sources([*run.graph.nodes.values(), node], run.graph.translation)
    return replace(run, graph=graph, error=Failure(type(error).__name__, message, RAISE))
