"""Copies the external weights that a session was given in memory.

The session keeps its own copy out of reach, and the options only point at the program's buffers,
which it may have freed. So they are read at once, and in a child process, where a bad address
does no harm.
"""

import ctypes
import faulthandler
import math
import os
import re
import signal
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import onnx
import onnxruntime

from graphdbg.backends.onnx import private
from graphdbg.backends.onnx.graph.outline import element_name, subgraphs
from graphdbg.backends.onnx.replay.options import (
    CPU,
    WEIGHTS_FOLDER,
    borrowed,
    configure,
    own_session,
)
from graphdbg.temporary import temporary_folder

LOST = (
    "The weights that the session was given in memory can no longer be read, so only its inputs "
    "and results are seen. Keep their buffers alive until the session is wrapped."
)
_PROBE_SECONDS = 30
_COPY_SECONDS = 600


def tensors_in(graph: Any) -> Iterator[tuple[str, Any]]:
    """The weights and the constants, also in bodies, each with the name of its value."""
    found = [(each.name, each) for each in graph.initializer]
    for node in graph.node:
        found += [(node.output[0], each.t) for each in node.attribute if each.HasField("t")]
        for body in subgraphs(node):
            yield from tensors_in(body)
    yield from found


def external_tensors(graph: Any) -> Iterator[tuple[str, Any]]:
    return (x for x in tensors_in(graph) if x[1].data_location == onnx.TensorProto.EXTERNAL)


def copy_buffers(session: Any, model: Any, folder: str) -> "Copies | None":
    """None if the session took its external weights from their files."""
    copies, options = Copies(), private.options_as_given(session)
    with borrowed(options, intra_op_num_threads=1), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of forking with threads; an alarm ends a deadlock
        if not (child := os.fork()):
            try:
                _fail_quietly()
                signal.alarm(_PROBE_SECONDS)
                if _holds_buffers(options):
                    signal.alarm(_COPY_SECONDS)
                    copies.write(options, model, folder)
                else:
                    (copies.folder / "unneeded").touch()
            finally:
                os._exit(0)
    with suppress(ChildProcessError):  # the program may reap its children itself
        os.waitpid(child, 0)
    if (copies.folder / "unneeded").exists():
        return None
    copies.are_lost = not (copies.folder / "done").exists()
    return copies


def _holds_buffers(options: Any) -> bool:
    proto = onnx.ModelProto(ir_version=7, opset_import=[onnx.OperatorSetIdProto(version=13)])
    weight = proto.graph.initializer.add(name="graphdbg", data_type=onnx.TensorProto.FLOAT)
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="graphdbg.none")
    proto.graph.output.add(name=weight.name)
    try:
        own_session(proto.SerializeToString(), options, CPU)
    except Exception as error:
        return private.tells_of_buffers(error)
    return False


class Copies:
    """A file for each external tensor of a model, in a folder that goes with this object."""

    are_lost = False

    def __init__(self) -> None:
        self.folder = temporary_folder(self)

    def redirect(self, model: Any) -> None:
        for number, (_, tensor) in enumerate(external_tensors(model.graph)):
            del tensor.external_data[:]
            tensor.external_data.add(key="location", value=str(number))

    def write(self, options: Any, model: Any, folder: str) -> None:
        proto = onnx.ModelProto(ir_version=max(model.ir_version, 4))
        proto.opset_import.extend(model.opset_import)
        graph, tensors = proto.graph, list(external_tensors(model.graph))
        last = {name: number for number, (name, _) in enumerate(tensors)}  # bodies may share names
        for number, (name, tensor) in enumerate(tensors):
            graph.initializer.append(tensor)
            graph.initializer[-1].name = name if last[name] == number else f"graphdbg.{number}"
            graph.output.add(name=graph.initializer[-1].name)
        if folder:
            configure(options, WEIGHTS_FOLDER, folder)
        data = proto.SerializeToString()
        session = own_session(data, options, CPU)
        for number, tensor in enumerate(graph.initializer):
            (value,) = onnxruntime.InferenceSession.run_with_ort_values(session, [tensor.name], {})
            with open(self.folder / str(number), "wb") as file:
                if size := _size_of(tensor):
                    file.write((ctypes.c_char * size).from_address(value.data_ptr()))
        (self.folder / "done").touch()


def _size_of(tensor: Any) -> int:
    element = element_name(tensor.data_type)
    bits = {"float": "32", "double": "64", "bool": "8"}.get(element, element)
    return (math.prod(tensor.dims) * int(re.findall(r"\d+", bits)[0]) + 7) // 8


def _fail_quietly() -> None:
    import resource  # only where there is fork

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
