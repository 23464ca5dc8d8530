"""Finds the optimizer pass by which the program's session differs from the plain one."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime

# The runtime cannot list its passes. It ignores a name that it does not know.
PASSES = """
    EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination
    CastElimination CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion
    FuseReluClip GemmSumFusion GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion
    ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite
    ReluQuantRewrite DoubleQDQPairsRemover ConstantSharing CommonSubexpressionElimination
    ConstantFolding MatMulAddFusion ReshapeFusion SliceConcatToSpaceToDepthFusion GeluFusionL1
    LayerNormFusionL1 QDQPropagationTransformer WeightBiasQuantization WhereDummyDq
    TransposeOptimizer TransposeOptimizer_CPUExecutionProvider QDQS8ToU8Transformer
    QDQSelectorActionTransformer GemmActivationFusion MatMulIntegerToFloatFusion
    DynamicQuantizeMatMulFusion ConvActivationFusion GeluFusion GeluFusionL2 LayerNormFusion
    LayerNormFusionL2 SimplifiedLayerNormFusion AttentionFusion EmbedLayerNormFusion
    GatherSliceToSplitFusion GatherToSliceFusion MatmulTransposeFusion BiasGeluFusion
    GroupQueryAttentionFusion SkipLayerNormFusion BiasSkipLayerNormFusion FastGeluFusion
    QuickGeluFusion SwiGluFusion GeluApproximation BiasSoftmaxFusion BiasDropoutFusion
    MatMulScaleFusion MatMulActivationFusion MatMulNBitsFusion DQMatMulNBitsFusion
    GroupQueryAttentionPreNormFusion Avx2WeightS8ToU8Transformer QDQFinalCleanupTransformer
    NchwcTransformer NhwcTransformer ConvAddActivationFusion
    FuseFp16InitializerToFp32NodeTransformer
""".split()  # noqa: SIM905
_MOST_CULPRITS = 4

Differs = Callable[[Any, Sequence[str]], bool]
"""Whether a session at that level, with those passes disabled, differs from the plain one."""


def _levels(highest: Any) -> list[Any]:
    known = onnxruntime.GraphOptimizationLevel.__members__.values()
    return sorted((each for each in known if int(each) <= int(highest)), key=int)


def advice_on_passes(highest: Any, differs: Differs) -> str:
    """`highest` is the level of the program's session."""
    levels = _levels(highest)
    if differs(levels[0], ()) or len(levels) == 1 or not differs(highest, ()):
        return ""  # then it is no pass, or it does not happen again
    first = bisect_left(levels, True, 1, len(levels) - 1, key=lambda each: differs(each, ()))
    level, lower = levels[first].name, levels[first - 1].name
    by_level = f"graph_optimization_level = GraphOptimizationLevel.{lower} in the SessionOptions"
    culprits = _culprits(lambda disabled: differs(highest, disabled))
    if not culprits:
        return f"A pass of the level {level} is the cause. To turn it off, set {by_level}."
    named = f"pass {culprits[0]} is" if len(culprits) == 1 else f"passes {', '.join(culprits)} are"
    return (
        f"The optimizer {named} the cause. Make the session with "
        f"InferenceSession(..., disabled_optimizers={culprits}), or set {by_level}."
    )


def _culprits(differs: Callable[[Sequence[str]], bool]) -> list[str]:
    """The fewest passes to disable. One may take over the harm that another did."""
    found: list[str] = []
    suspects = PASSES
    if differs(suspects):
        return []
    while len(found) < _MOST_CULPRITS:
        counts = range(len(suspects) + 1)
        needed = bisect_left(counts, True, 1, key=lambda k: not differs([*found, *suspects[:k]]))
        found.insert(0, suspects[needed - 1])
        suspects = suspects[: needed - 1]
        if not differs(found):
            return found
    return []
