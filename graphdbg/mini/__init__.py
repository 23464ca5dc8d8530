"""A small graph engine on NumPy, shaped like TensorFlow 1: `import graphdbg.mini as tf`."""

# mypy: implicit-reexport
# ruff: noqa: F401, F403
from graphdbg.mini import errors, nn, train
from graphdbg.mini.graph import *
from graphdbg.mini.ops import *
from graphdbg.mini.session import InteractiveSession, RunOptions, Session
from graphdbg.mini.stateful import *
from graphdbg.mini.tensor import bool_ as bool
from graphdbg.mini.tensor import float64, int64, string
from graphdbg.mini.train import gradients


def disable_eager_execution() -> None:
    """Does nothing: this engine only builds graphs."""


disable_v2_behavior = disable_eager_execution
