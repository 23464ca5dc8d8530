"""The program's SessionOptions and RunOptions, as the debugger's own sessions use them."""

import inspect
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import onnxruntime

from graphdbg.backends.onnx import private

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
CPU = ("CPUExecutionProvider",)
UNOPTIMIZED = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
_FATAL_ONLY = 4
_RUN_ENTRIES = (
    "memory.enable_memory_arena_shrinkage",
    "disable_synchronize_execution_providers",
    "gpu_graph_id",
    "qnn.htp_perf_mode",
    "qnn.perf_mode",
    "qnn.htp_perf_mode_post_run",
    "qnn.perf_mode_post_run",
    "qnn.rpc_control_latency",
    "qnn.lora_config",
)
_LEFT_OUT = re.compile(r"enable_(cuda|hip)_graph|trt_(cuda_graph|dump|engine_cache|profile)_")
"""A captured device graph needs fixed outputs. TensorRT's files and shapes are the program's."""
_lock = threading.RLock()


class CallOptions(NamedTuple):
    given: Any = None
    """The call's RunOptions."""
    takes_adapters: bool = True
    """`run_with_iobinding` ignores them."""


@contextmanager
def borrowed(options: Any, **settings: Any) -> Iterator[Any]:
    """Options cannot be copied, and only these hold the custom ops and the overrides."""
    settings = {
        "graph_optimization_level": UNOPTIMIZED,
        "optimized_model_filepath": "",
        "enable_profiling": False,
        "log_severity_level": _FATAL_ONLY,
        **settings,
    }
    with _lock:
        before = {name: getattr(options, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(options, name, value)
            yield options
        finally:
            for name, value in before.items():
                setattr(options, name, value)


def own_session(model: bytes, options: Any, providers: Sequence[str], **settings: Any) -> Any:
    """One that is not observed, even while every new session of the process is."""
    session = onnxruntime.InferenceSession.__new__(onnxruntime.InferenceSession)
    initialize = inspect.unwrap(onnxruntime.InferenceSession.__init__)
    initialize(session, model, options, providers, enable_fallback=0, **settings)
    private.forget_model(session)
    return session


def session_like(
    original: Any, proto: Any, weights_folder: str, disabled: Sequence[str] = (), **settings: Any
) -> Any:
    """Of `proto`, with the original's options and providers. `disabled` names optimizer passes."""
    with borrowed(original.get_session_options(), **settings) as options:
        names, given = original.get_providers(), original.get_provider_options()
        providers = providers_like(names, given, options)
        if weights_folder:
            configure(options, WEIGHTS_FOLDER, weights_folder)
        # Idle threads that spin would take cores from the program's own session.
        configure(options, "session.intra_op.allow_spinning", "0")
        configure(options, "ep.context_enable", "0")  # or it would write the program's file again
        model, passes = proto.SerializeToString(), {"disabled_optimizers": list(disabled)}
        if tuple(providers) != CPU:
            with suppress(Exception):  # the device may have no room for a second session
                given = {"provider_options": list(providers.values())}
                return own_session(model, options, list(providers), **given, **passes)
        return own_session(model, options, CPU, **passes)


def configure(options: Any, key: str, value: str) -> None:
    """An entry cannot be removed, but these are read only as a session is made."""
    if entry_of(options, key) != value:  # setting it twice logs a warning
        options.add_session_config_entry(key, value)


def entry_of(options: Any, key: str) -> str:
    with suppress(RuntimeError):  # raised if the entry is not set
        return str(options.get_session_config_entry(key))
    return ""


def providers_like(
    names: Sequence[str], given: Mapping[str, Mapping[str, str]], options: Any
) -> dict[str, dict[str, str]]:
    """For a second session, each with its options.

    The CPU is always listed, but must not be asked for where falling back on it is forbidden.
    """
    if entry_of(options, "session.disable_cpu_ep_fallback") == "1":
        names = [each for each in names if each not in CPU] or names
    return {
        name: {key: x for key, x in given.get(name, {}).items() if not _LEFT_OUT.match(key)}
        for name in names
    }


def entries_only(given: Any) -> Any:
    """New RunOptions, with no adapters. Entries cannot be listed, so the known ones are copied."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    if given is None:
        return options
    for key in _RUN_ENTRIES:
        with suppress(RuntimeError):  # raised if the entry is not set
            options.add_run_config_entry(key, given.get_run_config_entry(key))
    return options


def run_with(
    session: Any,
    names: Sequence[str] | None,
    feeds: Mapping[str, Any],
    given: Any,
    way: str = "run",
) -> list[Any]:
    """The `terminate` flag is meant for the program's own run, so it does not stop this one."""
    # Through the class, since `graphdbg run` observes the method of every instance.
    run = getattr(onnxruntime.InferenceSession, way)
    if given and not given.terminate:
        try:
            return list(run(session, names, feeds, given))
        except Exception:
            if not given.terminate:
                raise
    return list(run(session, names, feeds, entries_only(given)))
