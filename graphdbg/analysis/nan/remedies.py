"""What to try, fitted to the run. tests/analysis/nan/test_remedies.py applies each one."""

from collections.abc import Sequence

from graphdbg.analysis.nan.cause import Cause
from graphdbg.analysis.nan.elements import Operation, value_of
from graphdbg.analysis.nan.facts import Facts
from graphdbg.analysis.nan.links import Link, Reason
from graphdbg.model.run import Run

KEEP_POSITIVE = "keep the input positive (a sigmoid, a clip), or use a loss that takes logits"
ADD_JITTER = "add a small multiple of the identity matrix"
COMPARE_RANGES = "compare the inputs' ranges with what the op allows"
CHECK_DATA = "check the data, and how it is loaded and scaled"
FINITE_MASK = "mask with a large finite number, or select with `where` in place of arithmetic"
SKIP_EMPTY = "skip such batches, or divide a sum by max(count, 1)"
INITIALISE = "fill the tensor before it is used, as with zeros in place of empty"
LOWER_THE_RATE = "lower the learning rate, or clip the gradients"
_AWAY_FROM_THE_POINT = (
    "keep its input away from that point, with an epsilon or a `where` on the input itself"
)
_LARGEST_EPSILON = 1e-2
_MOST_OPS_TO_AN_EPSILON = 3


def epsilon_for(dtype: str) -> str:
    """One that the dtype can hold."""
    return "1e-4" if dtype == "float16" else "1e-12"


def is_training(run: Run) -> bool:
    graph = run.graph
    updates = (x for nodes in graph.writers.values() for x in nodes)
    return any(node.forward for node in graph.nodes.values()) or any(
        graph.meaning(node.name).op.name in ("update", "sparse_update") for node in updates
    )


def lost_epsilon(dtype: str, is_beside_one: bool = False) -> str:
    if is_beside_one:
        return "add the epsilon after the subtraction, or use a loss that takes logits"
    wider = "float64" if dtype == "float32" else "float32"
    return f"raise the epsilon to {epsilon_for(dtype)} or more, or compute this part in {wider}"


def for_an_overflow(facts: Facts) -> str:
    if is_training(facts.origin.run):
        return f"scale the inputs down, {LOWER_THE_RATE}"
    wider = "float32 or bfloat16" if facts.dtype == "float16" else "float64"
    return "scale the inputs down" + f", or compute this part in {wider}" * (facts.dtype != wider)


def for_a_singular_gradient(facts: Facts) -> str:
    forward = facts.origin.node.forward
    if forward and _is_followed_by_an_epsilon(facts.origin.run, forward.name):
        return "move the epsilon inside: added to the result, it does not protect the gradient"
    return _AWAY_FROM_THE_POINT


def _is_followed_by_an_epsilon(run: Run, name: str) -> bool:
    level = [name]
    for _ in range(_MOST_OPS_TO_AN_EPSILON):
        users = (each for node in level for each in run.graph.recipients(node))
        made = [run.by_name[f"{each}:0"][0] for each in users if f"{each}:0" in run.by_name]
        operations = [Operation(run, x) for x in made if not run.graph.nodes[x.node_name].forward]
        for operation in (each for each in operations if each.op in ("add", "clamp")):
            scalars = (value_of(run, x) for _, x in operation.read() if x.shape == ())
            if any(x is not None and 0 < x.real <= _LARGEST_EPSILON for x in scalars):
                return True
        level = [x.record.node_name for x in operations if x.op in ("identity", "reshape", "cast")]
    return False


def fitted(cause: Cause, links: Sequence[Link], facts: Facts, has_diverged: bool) -> Cause:
    """The cause and its remedy, given what lies behind it."""
    by_reason = {link.reason: link for link in reversed(links)}
    takes_a_log = facts.operation.op in ("log", "log1p")
    if lost := by_reason.get(Reason.LOST_EPSILON):
        dtype = lost.record.dtype
        text = f"{cause.text}, since the epsilon is lost in {dtype}"
        return cause._replace(text=text, remedy=lost_epsilon(dtype, "beside 1" in lost.what))
    if Reason.UNINITIALISED in by_reason:
        return cause._replace(text=f"{cause.text}, from uninitialised memory", remedy=INITIALISE)
    if Reason.EMPTY_MASK in by_reason and facts.operation.op in ("div", "reciprocal"):
        return cause._replace(remedy=SKIP_EMPTY)
    if Reason.SOFTMAX_UNDERFLOW in by_reason and takes_a_log:
        return cause._replace(remedy="use log_softmax, or a loss that takes logits")
    if Reason.SATURATION in by_reason and takes_a_log:
        return cause._replace(remedy="use a loss that takes logits, or log-sigmoid or log_softmax")
    if Reason.WEIGHT in by_reason and cause.overflows and has_diverged:
        return cause._replace(remedy=LOWER_THE_RATE)
    return cause
