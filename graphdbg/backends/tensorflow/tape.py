"""Keeps what stateful ops make inside loops and branches, or before a run fails.

Such tensors cannot be fetched, but TensorFlow's debug watches write them to files.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.instructions import Instruction
from graphdbg.backends.tensorflow.kernels import to_array
from graphdbg.backends.tensorflow.program import Program
from graphdbg.model.values import Array
from graphdbg.temporary import temporary_folder

_LOWERED_BODY = re.compile(r"/(body|cond|then|else|branch\d+)/_\d+(?=/)")
_TIMESTAMP = re.compile(r"_(\d+)(?:-(\d+))?$")
# A watch that cannot write fails the run, as does TensorFlow's own limit of 100 GB a process.
_SPARE_BYTES = 1 << 30
_MOST_BYTES = 1 << 35


def instruction_for(
    runtime_name: str, by_runtime_name: dict[str, Instruction]
) -> Instruction | None:
    """The instruction that the runtime runs under a name such as `while/body/_9/inner_0`."""
    name = _LOWERED_BODY.sub(r"/\1", runtime_name)
    return by_runtime_name.get(name) or by_runtime_name.get(name.removesuffix("_0"))


class Tape:
    bytes_written = 0
    """By all tapes of the process."""

    def __init__(
        self, program: Program, taped: Iterable[Instruction], prepare: Callable[[Any], object]
    ) -> None:
        """`prepare(options)` must make the runtime build the run's graph, and run nothing."""
        self._folder = temporary_folder(self)
        by_runtime_name = {instruction.runtime_name: instruction for instruction in taped}
        self._names: dict[tuple[str, int], str] = {}
        # Bodies get their runtime names only when lowered. A watch makes the runtime list them.
        prepare(self._watching(tf.compat.v1.RunOptions(), [("", 0)]))
        for path in self._folder.rglob("_tfdbg_graph_*"):
            graph = tf.compat.v1.GraphDef.FromString(_event(path).graph_def)
            for node in graph.node:
                instruction = instruction_for(node.name, by_runtime_name)
                if instruction and node.op.removeprefix("_Mkl") == instruction.op.type:
                    for slot, name in enumerate(instruction.outputs):
                        if name not in program.opaque:
                            self._names[node.name, slot] = name
        self.clear()

    def has_room(self) -> bool:
        try:
            free = shutil.disk_usage(self._folder).free
        except OSError:
            return False
        return free > _SPARE_BYTES and Tape.bytes_written < _MOST_BYTES

    def added_to(self, options: Any) -> Any:
        merged = tf.compat.v1.RunOptions()
        if options is not None:
            merged.CopyFrom(options)
        return self._watching(merged, self._names)

    def _watching(self, options: Any, outputs: Iterable[tuple[str, int]]) -> Any:
        for node_name, slot in outputs:
            options.debug_options.debug_tensor_watch_opts.add(
                node_name=node_name or "graphdbg/none",
                output_slot=slot,
                debug_ops=["DebugIdentity"],
                debug_urls=[f"file://{self._folder}"],
                tolerate_debug_op_creation_failures=True,
            )
        return options

    def _files(self) -> list[Path]:
        return [Path(folder, file) for folder, _, files in os.walk(self._folder) for file in files]

    def clear(self) -> None:
        folders = [str(self._folder)]  # on every run, so without the cost of `Path`
        while folders:
            for entry in os.scandir(folders.pop()):
                if entry.is_dir():
                    folders.append(entry.path)
                else:
                    Tape.bytes_written += entry.stat().st_size
                    os.unlink(entry.path)

    def read(self) -> dict[str, list[Array]]:
        """The values written since the tape was cleared, in order."""
        timed = [
            ((int(stamp[1]), int(stamp[2] or 0)), _event(path))
            for path in self._files()
            if not path.name.startswith("_tfdbg_") and (stamp := _TIMESTAMP.search(path.name))
        ]
        values: dict[str, list[Array]] = {}
        for _, event in sorted(timed, key=lambda pair: pair[0]):
            entry = event.summary.value[0]
            node_name, slot, _ = entry.node_name.rsplit(":", 2)
            if (name := self._names.get((node_name, int(slot)))) and entry.tensor.dtype:
                values.setdefault(name, []).append(to_array(tf.make_ndarray(entry.tensor)))
        return values


def _event(path: Path) -> Any:
    return private.Event.FromString(path.read_bytes())
