"""Expressions in which tensors' names stand in backticks, and the conditions of `run -f`."""

import ast
import builtins
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphdbg.model.errors import GraphdbgError, describe
from graphdbg.model.values import Array

REFERENCE = re.compile(r"`([^`]*)`")
_EXAMPLE = 'run -f "`loss` > 20"'


def evaluated(expression: str, value_of: Callable[[str], Array]) -> Any:
    scope: dict[str, Any] = {"np": np}

    def bind(match: re.Match[str]) -> str:
        variable = f"_tensor_{len(scope)}"
        scope[variable] = value_of(match[1])
        return variable

    code = REFERENCE.sub(bind, expression)
    try:
        with np.errstate(all="ignore"):
            return eval(code.strip(), scope)  # typed by the user; no link ever leads here
    except Exception as error:
        hint = isinstance(error, NameError | SyntaxError)
        advice = " Put a tensor's name in backticks, as in np.max(`loss:0`)." if hint else ""
        raise GraphdbgError(f"{describe(error)}.{advice}") from None


def is_a_condition(text: str) -> bool:
    """Whether the text is meant as a condition, and is no mistyped name of a filter."""
    return bool(re.search(r"[`<>=(]", text))


class Condition:
    """Whatever is wrong with its text is said before the program goes on."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: tuple[str, ...] = tuple(dict.fromkeys(REFERENCE.findall(text)))
        if text.count("`") % 2:
            raise GraphdbgError(f"A backtick in the condition is not closed. Write {_EXAMPLE}.")
        if not self.names or "" in self.names:
            raise GraphdbgError(f"A condition names its tensors in backticks, as in {_EXAMPLE}.")
        try:
            tree = ast.parse(REFERENCE.sub(" np ", text).strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise GraphdbgError(
                f"The condition is not a Python expression: {reason}. Write it like {_EXAMPLE}."
            ) from None
        if isinstance(tree.body, ast.Name):
            raise GraphdbgError(
                f"{text} compares nothing. Put the whole condition in quotes, as in {_EXAMPLE}."
            )
        if unknown := _free_names(tree) - {"np", *vars(builtins)}:
            raise GraphdbgError(
                f"The condition uses {min(unknown)}, which is not defined. A tensor's name goes in "
                f"backticks, and NumPy is np, as in {_EXAMPLE}."
            )

    def holds(self, values: Mapping[str, Array]) -> bool:
        """A condition on each element holds if it does for any."""
        answer = np.asarray(evaluated(self.text, values.__getitem__))
        if answer.dtype != bool:
            raise GraphdbgError(
                f"It gives {answer.dtype} values, not true or false. Compare, as in {_EXAMPLE}."
            )
        return bool(answer.any())


def _free_names(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    names = [each for each in nodes if isinstance(each, ast.Name)]
    bound = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    return {each.id for each in names} - bound - {x.arg for x in nodes if isinstance(x, ast.arg)}
