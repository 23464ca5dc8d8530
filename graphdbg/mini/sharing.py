"""Variables shared by name: `variable_scope` and `get_variable`."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from graphdbg.mini.dtypes import as_dtype, float32
from graphdbg.mini.graph import get_default_graph
from graphdbg.mini.initializers import (
    glorot_uniform_initializer,
    ones_initializer,
    zeros_initializer,
)
from graphdbg.mini.shapes import TensorShape
from graphdbg.mini.variables import Variable

AUTO_REUSE = "auto_reuse"


@dataclass
class VariableScope:
    """The prefix and the defaults that `get_variable` works under."""

    name: str = ""
    reuse: bool | str | None = False
    initializer: Any = None

    def reuse_variables(self) -> None:
        self.reuse = True

    def qualify(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name


def get_variable_scope() -> VariableScope:
    scope = get_default_graph().scope
    current: VariableScope = scope.variable_scope or VariableScope()
    scope.variable_scope = current
    return current


@contextmanager
def variable_scope(
    name_or_scope: str | VariableScope, *, initializer: Any = None, reuse: bool | str | None = None
) -> Iterator[VariableScope]:
    """Prefix the names of variables, and open a name scope. Inner scopes inherit `reuse`."""
    graph, outer = get_default_graph(), get_variable_scope()
    if isinstance(name_or_scope, VariableScope):
        outer, name, label = name_or_scope, name_or_scope.name, name_or_scope.name.split("/")[-1]
    elif isinstance(name_or_scope, str):
        name, label = outer.qualify(name_or_scope), name_or_scope
    else:
        raise TypeError(f"variable_scope takes a name or a scope, not {name_or_scope!r:.80}")
    initializer = outer.initializer if initializer is None else initializer
    inner = VariableScope(name, reuse or outer.reuse, initializer)
    with graph.name_scope(label or graph.scope.prefix), graph.scope.override(variable_scope=inner):
        yield inner


def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    *,
    trainable: bool | None = None,
) -> Variable:
    """Make the variable of this name in the current scope or, under `reuse`, find it."""
    graph, scope = get_default_graph(), get_variable_scope()
    name, shape = scope.qualify(name), TensorShape(shape)
    collection = f"shared variable {name}"
    existing: list[Variable] = graph.get_collection(collection)
    if existing:
        (found,) = existing
        if not scope.reuse:
            raise ValueError(f"variable {name} already exists; set reuse=True to share it")
        if not shape.is_compatible_with(found.shape):
            raise ValueError(f"variable {name} has shape {found.shape}, not {shape}")
        if dtype is not None and as_dtype(dtype) is not found.dtype:
            raise ValueError(f"variable {name} is {found.dtype.name}, not {as_dtype(dtype).name}")
        return found
    if scope.reuse and scope.reuse != AUTO_REUSE:
        raise ValueError(f"variable {name} does not exist; set reuse=AUTO_REUSE to make it")
    initial = scope.initializer if initializer is None else initializer
    if initial is None or callable(initial):
        if not shape.is_fully_defined():
            raise ValueError(f"variable {name} needs a known shape, not {shape}")
        dtype = float32 if dtype is None else as_dtype(dtype)
        default = glorot_uniform_initializer if dtype.is_floating else zeros_initializer
        recipe: Any = initial or default
        # Programs often pass these three without calling them.
        if recipe in (glorot_uniform_initializer, ones_initializer, zeros_initializer):
            recipe = recipe()
        initial = functools.partial(recipe, shape.as_list(), dtype=dtype)
    elif shape.rank is not None:
        raise ValueError(f"variable {name} takes its shape from its initial value; give no shape")
    with graph.name_scope(None):
        variable = Variable(initial, trainable, name=name, dtype=dtype)
    graph.add_to_collection(collection, variable)
    return variable
