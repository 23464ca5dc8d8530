"""Keeps what stateful ops make inside loops and branches, or before a run fails.

Such tensors cannot be fetched, but TensorFlow's debug watches write them to files.
"""

import copy
import itertools
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import Instruction, instruction_for
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.graph.training import in_differentiated_loops
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.values import Array
from graphdbg.temporary import temporary_folder

_TIMESTAMP = re.compile(r"_DebugIdentity_(\d+)(?:-(\d+))?$")
_SPARE_BYTES = 1 << 30
"""A watch that cannot write fails the run."""
_NOTES = frozenset({1, 2})
"""The depths at which TensorFlow writes a small note on each run, and one on each graph."""
_RUNS_PER_SWEEP = 32


class DiskFolder:
    def __init__(self) -> None:
        self.path = str(temporary_folder(self))

    def files(self) -> list[str]:
        return [os.path.join(folder, x) for folder, _, names in os.walk(self.path) for x in names]

    def make_room(self) -> bool:
        for path in self.files():
            os.unlink(path)
        return shutil.disk_usage(self.path).free > _SPARE_BYTES


class MemoryFolder:
    """Writing a file on the disk takes about as long as one iteration of a small loop."""

    def __init__(self) -> None:
        self.path = f"ram://graphdbg/{uuid.uuid4().hex}"
        self.depths: set[int] = set()
        """At which the values lie."""
        self._clearings = itertools.count()
        tf.io.gfile.makedirs(self.path)
        weakref.finalize(self, _remove, self.path, self.depths).atexit = False

    def files(self) -> list[str]:
        """The paths of what the watches have written, some of which are folders."""
        return _entries(self.path, self.depths | _NOTES)

    def make_room(self) -> bool:
        """TensorFlow's notes are removed only now and then, since each search takes time."""
        is_a_sweep = next(self._clearings) % _RUNS_PER_SWEEP == 0
        paths = self.files() if is_a_sweep else _entries(self.path, self.depths)
        for path in paths:
            tf.io.gfile.remove(path)
        # A watch crashes the process if it finds no folder at all above its file.
        tf.io.gfile.makedirs(self.path)
        return True


def _entries(folder: str, depths: Iterable[int]) -> list[str]:
    """Lists by pattern, since this file system loses `while` from a listing with `while_1`."""
    return [path for depth in depths for path in tf.io.gfile.glob(folder + "/*" * depth)]


def _remove(folder: str, depths: set[int]) -> None:
    for path in _entries(folder, range(max(depths | _NOTES) + 1)):
        tf.io.gfile.remove(path)


def fits_in_memory(program: Program, logged: Iterable[Instruction]) -> bool:
    """Whether all are draws in a body whose iterations the run keeps anyway, for its gradients.

    Any other loop, such as one over training steps, may make far more than it ever holds.
    """
    kept = in_differentiated_loops(program)
    return all(op_types.RANDOM.match(each.type) and each in kept for each in logged)


class DebugWatches:
    def __init__(
        self, program: Program, logged: Sequence[Instruction], prepare: Callable[[Any], object]
    ) -> None:
        """`prepare(options)` must make the runtime build the run's graph, and run nothing."""
        self._names: dict[tuple[str, int], str] = {}
        try:
            self._folder = MemoryFolder() if fits_in_memory(program, logged) else DiskFolder()
        except OSError:
            return
        # Bodies get their runtime names only when lowered. A watch makes the runtime list them.
        prepare(self._watching(None, [("", 0)]))
        graphs = (x for x in self._folder.files() if "_tfdbg_graph_" in os.path.basename(x))
        nodes = (tf.compat.v1.GraphDef.FromString(_event(x).graph_def).node for x in graphs)
        by_runtime_name = {instruction.runtime_name: instruction for instruction in logged}
        for node in itertools.chain(*nodes):
            instruction = instruction_for(node.name, by_runtime_name)
            if instruction and node.op.removeprefix("_Mkl") == instruction.op.type:
                outputs = enumerate(instruction.outputs)
                self._names |= {(node.name, k): x for k, x in outputs if x not in program.opaque}
        if isinstance(self._folder, MemoryFolder):
            # A node's files lie in its device's folder, and there in a folder for each scope.
            self._folder.depths.update(name.count("/") + 2 for name, _ in self._names)

    def make_room(self) -> bool:
        """Removes the last run's files. False if this run must do without watches."""
        try:
            return bool(self._names) and self._folder.make_room()
        except OSError:
            return False

    def added_to(self, options: Any) -> Any:
        return self._watching(options, self._names)

    def _watching(self, options: Any, outputs: Iterable[tuple[str, int]]) -> Any:
        options = copy.deepcopy(options) or tf.compat.v1.RunOptions()
        # Or TensorFlow would fail the run in which the process's watches have written 100 GB.
        options.debug_options.reset_disk_byte_usage = True
        for node_name, slot in outputs:
            options.debug_options.debug_tensor_watch_opts.add(
                node_name=node_name or "graphdbg/none",
                output_slot=slot,
                debug_ops=["DebugIdentity"],
                debug_urls=[f"file://{self._folder.path}"],
                tolerate_debug_op_creation_failures=True,
            )
        return options

    def read(self) -> dict[str, list[Array]]:
        """The values written since the folder was cleared, in order."""
        timed = [
            ((int(stamp[1]), int(stamp[2] or 0)), _event(path))
            for path in self._folder.files()
            if (stamp := _TIMESTAMP.search(path))
        ]
        values: dict[str, list[Array]] = {}
        for _, event in sorted(timed, key=lambda pair: pair[0]):
            entry = event.summary.value[0]
            node_name, slot, _ = entry.node_name.rsplit(":", 2)
            if (name := self._names.get((node_name, int(slot)))) and entry.tensor.dtype:
                values.setdefault(name, []).append(to_array(tf.make_ndarray(entry.tensor)))
        return dict(sorted(values.items()))


def _event(path: str) -> Any:
    with tf.io.gfile.GFile(path, "rb") as file:
        return private.Event.FromString(file.read())
