"""tfdbg's session wrappers, with the arguments of TensorFlow 1.x and 2.x."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from graphdbg.backends.protocol import Call, Observer
from graphdbg.backends.registry import stand_in_for
from graphdbg.backends.shared.stand_in import leave_open
from graphdbg.model.run import EVERYTHING, Selection
from graphdbg.session.debugger.observer import Debugger
from graphdbg.session.options import Options, compiled
from graphdbg.session.recorder import Recorder

_UI_TYPES = {"curses": "screen", "readline": "line"}
_OLD_SPELLINGS = {"whitelist": "allowlist", "blacklist": "denylist"}


def respelled(keywords: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments of TensorFlow 1.x under their later names."""
    renamed = {}
    for name, value in keywords.items():
        stem, _, ending = name.rpartition("_")
        renamed[f"{stem}_{_OLD_SPELLINGS[ending]}" if ending in _OLD_SPELLINGS else name] = value
    return renamed


class WatchOptions:
    """What a `watch_fn` asks for. Values are always kept, whatever the `debug_ops`."""

    def __init__(
        self,
        debug_ops: Sequence[str] | str | None = None,
        node_name_regex_allowlist: str | None = None,
        op_type_regex_allowlist: str | None = None,
        tensor_dtype_regex_allowlist: str | None = None,
        tolerate_debug_op_creation_failures: bool = False,
        **whitelists: str | None,
    ) -> None:
        self.debug_ops = debug_ops or ["DebugIdentity"]
        self.node_name_regex_allowlist = node_name_regex_allowlist
        self.op_type_regex_allowlist = op_type_regex_allowlist
        self.tensor_dtype_regex_allowlist = tensor_dtype_regex_allowlist
        self.tolerate_debug_op_creation_failures = tolerate_debug_op_creation_failures
        for name, value in respelled(whitelists).items():
            if name not in vars(self):
                raise TypeError(f"WatchOptions has no argument {name!r}.")
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_whitelist"):
            return getattr(self, name.replace("_whitelist", "_allowlist"))
        raise AttributeError(name)


def local_debugger(
    ui_type: str | None = None,
    dump_root: str | None = None,
    thread_name_filter: str | None = None,
    config_file_path: str | bool | None = None,
) -> Debugger:
    if ui_type is not None and ui_type not in _UI_TYPES:
        raise ValueError(f"ui_type must be 'curses' or 'readline', not {ui_type!r}.")
    settings_path = str(config_file_path) if config_file_path else None
    ui = _UI_TYPES.get(ui_type or "", "auto")
    options = Options(dump_root or None, thread_name_filter=thread_name_filter, ui=ui)
    return Debugger(options, settings_path)


def dumping_recorder(
    session_root: str, watch_fn: Callable[[Any, Any], Any] | None, thread_name_filter: str | None
) -> Recorder:
    if watch_fn is not None and not callable(watch_fn):
        raise TypeError(f"watch_fn must be a function f(fetches, feed_dict), not {watch_fn!r}.")

    def choose(number: int, call: Call) -> Selection:
        if watch_fn is None:
            return EVERYTHING
        # A session's call has the fetches and feeds as the caller passed them.
        options = watch_fn(*getattr(call, "arguments", None) or (call.fetch_names(), call.feeds()))
        if isinstance(options, tuple):
            options = WatchOptions(*options)
        names = (f"{each}_regex_allowlist" for each in ("node_name", "op_type", "tensor_dtype"))
        return Selection(*(compiled(name, getattr(options, name)) for name in names))

    return Recorder(Options(session_root, thread_name_filter=thread_name_filter), choose)


def _wrapper(sess: Any, observer: Observer) -> Any:
    wrapper = stand_in_for(sess, observer)
    leave_open(wrapper)
    return wrapper


def LocalCLIDebugWrapperSession(
    sess: Any, dump_root: str | None = None, *rest: Any, log_usage: bool = True, **keywords: Any
) -> Any:
    """`graphdbg.wrap`. Further arguments: `ui_type`, `thread_name_filter`, `config_file_path`."""
    if rest and isinstance(rest[0], bool):  # until TensorFlow 2.13, log_usage came third
        rest = rest[1:]
    if rest:
        return _wrapper(sess, local_debugger(rest[0], dump_root, *rest[1:], **keywords))
    return _wrapper(sess, local_debugger(dump_root=dump_root, **keywords))


def DumpingDebugWrapperSession(
    sess: Any,
    session_root: str,
    watch_fn: Callable[[Any, Any], Any] | None = None,
    thread_name_filter: str | None = None,
    pass_through_operrors: bool | None = None,
    log_usage: bool = True,
) -> Any:
    """`graphdbg.record`. An op's error is always raised."""
    return _wrapper(sess, dumping_recorder(session_root, watch_fn, thread_name_filter))


def _not_offered(name: str, replacement: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"graphdbg has no {name}. Use {replacement}.")

    return refuse


_FOR_GRPC = "graphdbg.record(sess, DIR) or DumpingDebugHook, and then `graphdbg open DIR`"
_FOR_TENSORBOARD = (
    "graphdbg.wrap(sess) or LocalCLIDebugHook; for TensorBoard's views, graphdbg.record(sess, DIR) "
    "and then `graphdbg export DIR LOGDIR`"
)
GrpcDebugWrapperSession = _not_offered("GrpcDebugWrapperSession", _FOR_GRPC)
GrpcDebugHook = _not_offered("GrpcDebugHook", _FOR_GRPC)
TensorBoardDebugWrapperSession = _not_offered("TensorBoardDebugWrapperSession", _FOR_TENSORBOARD)
TensorBoardDebugHook = _not_offered("TensorBoardDebugHook", _FOR_TENSORBOARD)
