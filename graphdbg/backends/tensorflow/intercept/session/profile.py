"""The time of each op, from the runtime's own trace."""

import copy
import re
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow.graph.instructions import instruction_for
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.run import Timing

_LABELLED_TYPE = re.compile(r" = (\w+)\(")
_PLUMBING = ("_SOURCE", "_SINK", "_arg_", "_retval_")


def tracing(options: Any) -> Any:
    merged = copy.deepcopy(options) or tf.compat.v1.RunOptions()
    merged.trace_level = merged.FULL_TRACE
    return merged


def timings(program: Program, run_metadata: Any) -> list[Timing]:
    """An op that the runtime made itself, by fusing or lowering, keeps its runtime name."""
    by_runtime_name = {instruction.runtime_name: instruction for instruction in program}
    entries = [
        (device.device, stats)
        for device in run_metadata.step_stats.dev_stats
        for stats in device.node_stats
        if not stats.node_name.startswith(_PLUMBING)
    ]
    start = min((stats.all_start_micros for _, stats in entries), default=0)
    found = []
    for device, stats in entries:
        name = stats.node_name.partition(":")[0]
        instruction = instruction_for(name, by_runtime_name)
        label = _LABELLED_TYPE.search(stats.timeline_label)
        found.append(
            Timing(
                node=instruction.name if instruction else name,
                op_type=instruction.op.type if instruction else label[1] if label else "",
                device=device,
                start=stats.all_start_micros - start,
                op_time=stats.op_end_rel_micros - stats.op_start_rel_micros,
                exec_time=stats.all_end_rel_micros,
            )
        )
    return found
