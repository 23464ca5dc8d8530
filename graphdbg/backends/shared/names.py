"""Names that are unique within a run."""

from collections.abc import Iterable


class UniqueNames:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._suffixes = dict.fromkeys(taken, 0)
        """For each name that is taken, the last suffix that was tried after it."""

    def take(self, wanted: str) -> str:
        """`wanted`, or else the first of `wanted_1`, `wanted_2` and so on that is free."""
        name = wanted
        while name in self._suffixes:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._suffixes[name] = 0
        return name
