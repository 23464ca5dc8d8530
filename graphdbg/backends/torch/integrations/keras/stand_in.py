"""The stand-in for a Keras layer or model."""

import operator
from functools import partial, wraps
from typing import Any

from torch.compiler import is_dynamo_compiling

from graphdbg.backends.shared.keras import LOOPING_METHODS
from graphdbg.backends.torch.integrations import trainers
from graphdbg.backends.torch.integrations.keras import private
from graphdbg.backends.torch.integrations.keras.patches import is_symbolic
from graphdbg.backends.torch.intercept.stand_ins import Function, loop_method, outside_graphs
from graphdbg.backends.torch.private import not_compiled


class KerasLayer(Function):
    """Other modules get a subclass, but Keras saves a layer by its class."""

    @not_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._graphdbg_target
        if is_dynamo_compiling() or is_symbolic(args, kwargs) or private.is_finding_shapes():
            return target(*args, **kwargs)
        return outside_graphs(self, target.call, target, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in LOOPING_METHODS and name not in trainers.LOOP_METHODS:
            return found
        method = loop_method(lambda _, /, *args, **kwargs: found(*args, **kwargs))
        return wraps(found)(partial(method, self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self._graphdbg_target], 0)
