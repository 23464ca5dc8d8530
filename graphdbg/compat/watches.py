"""tfdbg's helpers that only set TensorFlow's own run options. They remain TensorFlow's."""

from typing import Any

from tensorflow.python.debug.lib import debug_gradients, debug_graphs, debug_utils

from graphdbg.compat.wrappers import respelled

add_debug_tensor_watch = debug_utils.add_debug_tensor_watch
reconstruct_non_debug_graph_def = debug_graphs.reconstruct_non_debug_graph_def
GradientsDebugger = debug_gradients.GradientsDebugger


def watch_graph(*arguments: Any, **keywords: Any) -> None:
    debug_utils.watch_graph(*arguments, **respelled(keywords))


def watch_graph_with_denylists(*arguments: Any, **keywords: Any) -> None:
    debug_utils.watch_graph_with_denylists(*arguments, **respelled(keywords))


watch_graph_with_blacklists = watch_graph_with_denylists
