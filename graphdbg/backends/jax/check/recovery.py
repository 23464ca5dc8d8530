"""A training loop that deals with a NaN outside the call that made it.

It may drop the step's results, or hand the gradients to an update that tests them. The call that
made the NaN then looks like any faulty one, and only the next call shows the difference.
"""

import dis
import inspect
import re
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from graphdbg.backends.shared.stacks import locals_of, owner_of, source_of
from graphdbg.model.graph import Owner

_TESTS = re.compile(r"is_?(nan|inf|finite)$|nan_to_num|all_finite")
_OPTIMIZERS_THAT_TEST = re.compile(r"apply_if_finite|zero_nans")


def loop_tests_for_nans(frame: FrameType | None) -> bool:
    """Whether the innermost loop of the program's around this frame names a test for NaNs.

    Only then is a call's fault held back until the next call.
    """
    is_named = False
    while frame is not None:
        code = frame.f_code
        if owner_of(code.co_filename) is Owner.USER:
            in_loop = _names_in_loop(code, frame.f_lasti)
            names = code.co_names if in_loop is None else in_loop
            is_named = is_named or _leads_to_a_test(names, frame.f_globals | locals_of(frame))
            if in_loop is not None:
                return is_named or _has_an_optimizer_that_tests(code.co_filename)
        frame = frame.f_back
    return False


def function_tests_for_nans(function: Any) -> bool:
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return False
    return _leads_to_a_test(_names_in(function.__code__), function.__globals__)


def _leads_to_a_test(names: Sequence[str], variables: dict[str, Any]) -> bool:
    """Themselves, or in a function of the program's that one of them stands for."""
    found = list(names)
    for value in map(variables.get, names):
        # A static look-up runs none of the program's code.
        function = inspect.getattr_static(value, "__wrapped__", value)
        if inspect.isfunction(function) and owner_of(function.__code__.co_filename) is Owner.USER:
            found += _names_in(function.__code__)
    return any(map(_TESTS.search, found))


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


@lru_cache(256)
def _names_in_loop(code: CodeType, offset: int) -> Sequence[str] | None:
    """None if that offset lies in no loop."""
    instructions = list(dis.get_instructions(code))
    jumps = [(x.argval, x.offset) for x in instructions if "JUMP_BACKWARD" in x.opname]
    starts = [start for start, end in jumps if start <= offset <= end]
    if not starts:
        return None
    end = max(end for start, end in jumps if start == max(starts))
    names = []
    for value in (x.argval for x in instructions if max(starts) <= x.offset <= end):
        if isinstance(value, CodeType):
            names += _names_in(value)
        elif isinstance(value, str) and value.isidentifier():
            names.append(value)
    return names


@lru_cache(256)
def _has_an_optimizer_that_tests(file: str) -> bool:
    return any(map(_OPTIMIZERS_THAT_TEST.search, source_of(file)))
