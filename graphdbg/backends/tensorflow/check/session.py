"""When the variables that a session's run has written are checked."""

from collections.abc import Collection
from itertools import count
from typing import Any

import numpy as np

from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.variables import FULL_CHECK_EVERY, MANY_VARIABLES
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.values import Array, is_finite

_MOST_PACKED_BYTES = 1 << 25


class StateSchedule:
    def __init__(self, plan: Plan) -> None:
        variables = plan.variables
        dtypes = {name: variables.dtype_of(name) for name in variables.written}
        self.written = tuple(name for name, x in dtypes.items() if x.is_floating or x.is_complex)
        """The floats. They are checked together once in `FULL_CHECK_EVERY` runs."""
        costly = set(self.written) & variables.used - variables.needed_to_replay
        costly = set() if variables.are_small(costly) else costly
        self.each_run = tuple(name for name in self.written if name not in costly)
        """All but large optimizer state and large tables."""
        self.leaves_some = bool(costly)
        self.lookups = [x for x in plan.program if _is_plain_lookup(x) and x.variables[0] in costly]
        """The ops that read rows of the large tables. Running them again after the call shows the
        rows that it updated, without a copy of the table."""
        is_alike = len({dtypes[name] for name in self.each_run}) == 1
        fits = sum(map(variables.bytes_of, self.each_run)) <= _MOST_PACKED_BYTES
        can_pack = is_alike and fits and variables.used.issuperset(self.each_run)
        self.packed = self.each_run if can_pack else ()
        """Those that a snapshot copies into one buffer."""
        self.can_wait = len(self.packed) > MANY_VARIABLES
        """Whether they are best checked in the next run's snapshot, which spares a read."""
        self._runs = count(1)

    def is_due_for_all(self) -> bool:
        """Counts a run."""
        return not next(self._runs) % FULL_CHECK_EVERY


class Snapshot:
    """Variables as they are before a run.

    The runtime copies a variable that is written while its value is held. One copy of many, made
    here, costs less. And a ref variable is written in place, held or not.
    """

    def __init__(self, values: dict[str, Any], packed: Collection[str], has_refs: bool) -> None:
        self.unset = [name for name, value in values.items() if value is None]
        for name in self.unset:
            del values[name]
        self._packed = [name for name in packed if name in values]
        arrays = list(map(values.pop, self._packed))
        self._shapes = [each.shape for each in arrays]
        self._buffer = np.concatenate(arrays or [()], axis=None)
        self._others = {k: to_array(x).copy() for k, x in values.items()} if has_refs else values

    @property
    def is_packed_finite(self) -> bool:
        return is_finite(self._buffer)

    def values(self) -> dict[str, Array]:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes], dtype=int)
        pieces = zip(self._packed, np.split(self._buffer, ends), self._shapes, strict=False)
        others = {name: to_array(value) for name, value in self._others.items()}
        return others | {name: piece.reshape(shape) for name, piece, shape in pieces}


def _is_plain_lookup(instruction: Instruction) -> bool:
    """Whether it reads rows of a variable, and with the row numbers fed would run nothing else."""
    if instruction.type != "ResourceGather" or instruction.role is not OpRole.READ:
        return False
    op, handle = instruction.op, instruction.op.inputs[0].op
    waits = op.control_inputs or handle.control_inputs or instruction.inner
    return handle.type == "VarHandleOp" and not waits and op.graph.is_feedable(op.inputs[1])
