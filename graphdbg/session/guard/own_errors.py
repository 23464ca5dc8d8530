"""Keeps the guard from replaying again and again for an error that the program expects."""

from collections import Counter

_FEW_REPLAYS = 3
_LONGEST_MESSAGE = 200
_MOST_KINDS = 1000


class OwnErrors:
    """Counts the program's errors whose cause has turned out not to lie in the values."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[type, str]] = Counter()

    def is_worth_a_replay(self, error: BaseException) -> bool:
        return self._counts[_kind_of(error)] < _FEW_REPLAYS

    def add(self, error: BaseException) -> None:
        if len(self._counts) < _MOST_KINDS:
            self._counts[_kind_of(error)] += 1


def _kind_of(error: BaseException) -> tuple[type, str]:
    return type(error), str(error)[:_LONGEST_MESSAGE]
