"""The names that a step function knows its arguments and its surroundings by."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def variables_in_reach(step: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """The names that a step function, and the functions that it calls, know things by."""
    function = getattr(step, "__func__", step)
    if inspect.isfunction(function):
        found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # not yet assigned
                found[name] = cell.cell_contents
        yield from found.items()
        yield from getattr(getattr(step, "__self__", None), "__dict__", {}).items()
        if depth:
            for each in found.values():
                yield from variables_in_reach(each, depth - 1)


def by_name(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments. `inspect.signature` would cost as much as a small step's checks."""
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    names = code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()
    rest = args[len(names) :]
    is_named = code and code.co_flags & inspect.CO_VARARGS
    rest_name = (
        code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
        if code and is_named
        else "input"
    )
    return {**dict(zip(names, args, strict=False)), **({rest_name: rest} if rest else {}), **kwargs}
