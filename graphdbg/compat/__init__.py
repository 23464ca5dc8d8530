"""tfdbg's names, each imported when it is first used, since some need TensorFlow."""

import importlib
from typing import Any

_NAMES_BY_MODULE = {
    "wrappers": [
        "DumpingDebugWrapperSession", "GrpcDebugHook", "GrpcDebugWrapperSession",
        "LocalCLIDebugWrapperSession", "TensorBoardDebugHook", "TensorBoardDebugWrapperSession",
        "WatchOptions",
    ],
    "hooks": ["DumpingDebugHook", "LocalCLIDebugHook"],
    "watches": [
        "GradientsDebugger", "add_debug_tensor_watch", "reconstruct_non_debug_graph_def",
        "watch_graph", "watch_graph_with_blacklists", "watch_graph_with_denylists",
    ],
    "dump_dir": ["DebugDumpDir", "WatchKeyDoesNotExistInDebugDumpDirError"],
    "dump_data": [
        "DebugTensorDatum", "InconvertibleTensorProto", "load_tensor_from_event",
        "load_tensor_from_event_file",
    ],
}  # fmt: skip
MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}


def load(name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"graphdbg.compat.{MODULE_OF[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        raise ImportError(
            f'graphdbg.{name} needs TensorFlow. In the clone, run: pip install ".[tensorflow]"'
        ) from None
