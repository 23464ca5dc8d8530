"""What the adapters that follow a loss scaler have in common."""

from collections.abc import Iterable

from graphdbg.model.run import Run, Skipped


class Streak:
    """Counts the updates in a row that a scaler skips."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def skipped(self, scale: float, are_finite: list[bool]) -> Skipped | None:
        """After a call, which may have made several steps."""
        for each in are_finite:
            self._in_a_row = 0 if each else self._in_a_row + 1
        return Skipped(scale, self._in_a_row) if self._in_a_row and are_finite else None


def count_as_results(run: Run, skipped: Skipped, tested: Iterable[str]) -> None:
    """In a step that is skipped, the gradients that the scaler has tested reach nothing else."""
    run.skipped, run.fetches = skipped, (*run.fetches, *filter(run.by_name.__contains__, tested))
