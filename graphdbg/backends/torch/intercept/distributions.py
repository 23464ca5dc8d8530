"""Makes each method of the usual distributions one call for a function mode of ours.

Drawing one action from a `Categorical` takes about forty small ops, most of which test arguments.
"""

from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.distributions import Bernoulli, Categorical, Normal

from graphdbg.backends.shared.patches import patch
from graphdbg.backends.torch import private
from graphdbg.backends.torch.intercept.function_mode import OwnMode, thread

_KINDS = (Bernoulli, Categorical, Normal)
"""Their attributes are all tensors and numbers."""
_METHODS = ("__init__", "sample", "rsample", "log_prob", "entropy")


def patch_distributions(undoing: ExitStack) -> None:
    for kind in _KINDS:
        for name in filter(vars(kind).__contains__, _METHODS):
            patch(undoing, kind, name, _as_one_call(kind, vars(kind)[name]))


@cache
def _names_in(spelt: str) -> list[list[str]]:
    return [each.split() for each in spelt.split(",")]


@cache
def _as_one_call(kind: type, original: Any) -> Any:
    is_first = original.__name__ == "__init__"

    @wraps(original)
    def function(spelt: str, /, *items: Any) -> Any:
        """Takes the attributes and gives the new ones, so that a replay needs no object.

        `spelt` has their names, and after a comma those of the last items, which are keywords.
        """
        distribution: Any = object.__new__(kind)
        attributes, (names, keywords) = vars(distribution), _names_in(spelt)
        attributes.update(zip(names, items, strict=False))
        first, last = len(names), len(items) - len(keywords)
        kwargs = dict(zip(keywords, items[last:], strict=True)) if keywords else {}
        result = original(distribution, *items[first:last], **kwargs)
        new = [*attributes][0 if is_first else first :]  # the other methods only add attributes
        return (result, *map(attributes.get, new), " ".join(new)) if new else result

    @private.not_compiled
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or type(self) is not kind:
            return original(self, *args, **kwargs)
        mode, decisions = private.only_function_mode(), thread.decisions
        is_ours = isinstance(mode, OwnMode)
        try:
            thread.decisions = None  # theirs only test arguments, and raise at a NaN
            if is_ours:
                private.FUNCTION_MODES.pop()
            if not is_ours or mode is thread.prober:
                return original(self, *args, **kwargs)
            attributes = vars(self)
            spelt = f"{' '.join(attributes)},{' '.join(kwargs)}"
            items = (spelt, *attributes.values(), *args, *kwargs.values())
            result = mode.__torch_function__(function, (), items)
        finally:
            thread.decisions = decisions
            if is_ours:
                private.FUNCTION_MODES.push(mode)
        if type(result) is tuple:
            result, *values, names = result
            attributes.update(zip(names.split(), values, strict=True))
        return result

    return wraps(original)(method)
