"""The cause of a fault that no op of the run has computed."""

import numpy as np

from graphdbg.analysis.elements import value_of
from graphdbg.analysis.nan.causes import remedies
from graphdbg.analysis.nan.causes.cause import Cause, Code
from graphdbg.analysis.nan.causes.facts import Facts
from graphdbg.model.graph import GRADIENT_SUFFIX, ONLY_COMPILED, SOURCE, Kind

_ORDINARY = 1e6


def cause_of_given(facts: Facts, word: str) -> Cause | None:
    origin = facts.origin
    if origin.is_unreproduced and origin.node.attrs.get(ONLY_COMPILED):
        return Cause(
            Code.NOT_REPRODUCED,
            f"{word} appears only when compiled, and not when the ops run one by one",
            "fused ops round differently, so clip what goes into a root, a log or a division",
        )
    if origin.is_unreproduced:
        return Cause(
            Code.NOT_REPRODUCED,
            f"the real run held {word} here, but the replay did not show the fault",
            "a rewrite, a race or random numbers may differ; capture the run itself, with `record`",
        )
    if origin.leaked and origin.node.forward:
        return Cause(
            Code.LEAK,
            f"the non-finite values fed to {origin.leaked.node_name} are masked out of the "
            f"results, but leak into the gradient of {origin.node.forward.op_type} (0 * NaN)",
            "replace them with zeros before they enter the model, and keep the mask as it is",
        )
    if source := origin.node.attrs.get(SOURCE):
        remedy = "check what that function computes, and the data that it is given"
        return Cause(Code.GIVEN, f"{word}{facts.in_sample} came from {source}", remedy)
    if origin.is_input:
        text = f"the fed value holds {word}{facts.in_sample}"
        return Cause(Code.GIVEN, text, remedies.CHECK_DATA)
    if origin.is_received:
        remedy = "`graphdbg why ROOT`, on the root of all ranks, names the one where it was born"
        return Cause(Code.GIVEN, f"{word} was received from another process", remedy)
    if origin.node.kind is Kind.OP:
        return None
    if _looks_uninitialised(facts):
        text = f"it holds {word} among stray numbers, as uninitialised memory does"
        remedy = "initialise it: `empty` and a bare Tensor(size) do not"
        return Cause(Code.UNINITIALISED, text, remedy)
    if origin.node.kind is Kind.CONSTANT:
        remedy = "use a finite value, or keep it out of the results"
        return Cause(Code.GIVEN, f"the constant holds {word}", remedy)
    since = f"already held {word} when run #{origin.run.number} began"
    if origin.node.name.endswith(GRADIENT_SUFFIX):
        remedy = "clear the gradients after a bad backward pass, or look at the run that made it"
        return Cause(Code.GIVEN, f"the accumulated gradient {since}", remedy)
    remedy = "look at what last wrote it: an earlier run, code between runs, or a checkpoint"
    if origin.run.number <= 1:
        remedy = "check how it is initialised, and any checkpoint"
    return Cause(Code.GIVEN, f"the variable {since}", remedy)


def _looks_uninitialised(facts: Facts) -> bool:
    """Whether it holds subnormal and vast numbers, as pointers read as floats are."""
    value = value_of(facts.origin.run, facts.origin.record)
    if value is None or facts.dtype not in ("float32", "float64"):
        return False
    sizes = np.abs(value[np.isfinite(value)])
    is_subnormal = (sizes > 0) & (sizes < np.finfo(value.dtype).tiny)
    is_ordinary = (sizes > 1 / _ORDINARY) & (sizes < _ORDINARY)
    return bool(is_subnormal.any() and is_ordinary.mean() < 0.9)
