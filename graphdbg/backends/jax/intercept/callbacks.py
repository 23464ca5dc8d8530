"""Keeps what Python callbacks return to compiled code, since a replay must not call them again."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from graphdbg.backends.jax import private
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.values import Array


class Answer(NamedTuple):
    callback: Any
    given: list[Array]
    returned: list[Array] | str
    """Or the words of the error that it raised."""


_logs: dict[int, list[Answer]] = {}


def _call_and_note(original: Any, /, *given: Any, **parameters: Any) -> Any:
    def note(returned: list[Array] | str) -> None:
        for log in list(_logs.values()):
            log.append(Answer(parameters["callback"], list(map(np.array, given)), returned))

    try:
        returned = original(*given, **parameters)
    except Exception as error:
        note(str(error))
        raise
    note(list(map(np.array, returned)))
    return returned


def _patch(undoing: ExitStack) -> None:
    for owner, name in private.CALLBACKS:
        patch(undoing, owner, name, partial(_call_and_note, getattr(owner, name)))


_installation = Installation(_patch)


@contextmanager
def noted(log: list[Answer]) -> Iterator[None]:
    """They run on the runtime's threads, so the block must wait for its results."""
    release, _logs[id(log)] = _installation.acquire(), log
    try:
        yield
        jax.effects_barrier()
    finally:
        del _logs[id(log)]
        release()


def take_answer(log: list[Answer], callback: Any, given: Sequence[Array]) -> list[Array] | None:
    """The compiler is free to reorder the calls, so one with these arguments is preferred."""

    def fits(answer: Answer) -> bool:
        pairs = zip(answer.given, given, strict=False)
        return all(x.shape == y.shape and np.allclose(x, y, equal_nan=True) for x, y in pairs)

    places = [k for k, each in enumerate(log) if each.callback == callback]
    if not places:
        source = private.source_of_callback(callback)
        places = [k for k, x in enumerate(log) if private.source_of_callback(x.callback) == source]
    place = next((k for k in places if fits(log[k])), places[0] if places else None)
    returned = None if place is None else log.pop(place).returned
    if isinstance(returned, str):
        raise GraphdbgError(returned)
    return returned
