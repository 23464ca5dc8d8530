"""Says that a fault was seen before its replay begins, since a job may be killed in a long one."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from graphdbg.backends.outcome import Role, Suspect
from graphdbg.backends.shared.stacks import users_line
from graphdbg.session.turns import Turn
from graphdbg.system.notices import notify

_LONG_SECONDS = 2.0
_MOST_NAMES = 3


class Announcements:
    def __init__(self) -> None:
        self._said: set[str] = set()

    @contextmanager
    def before_a_replay(self, turn: Turn, suspects: Sequence[Suspect]) -> Iterator[None]:
        """What may yet turn out to be a mask is told only if the replay takes long."""
        certain = [each for each in suspects if _is_certain(each, turn)]
        names = ", ".join(each.name for each in (certain or suspects)[:_MOST_NAMES])
        line = users_line()
        place = f" (seen at {Path(line.file).name}:{line.line})" if line else ""
        state = "Not finite" if certain else "Perhaps a NaN or an infinity"
        message = f"{state} in run #{turn.number}{place}: {names}. Replaying it to find the cause."
        timer = threading.Timer(_LONG_SECONDS, self._say, (names, message))
        if certain:
            self._say(names, message)
        else:
            with suppress(RuntimeError):  # some Pythons start no thread at exit
                timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _say(self, names: str, message: str) -> None:
        if names not in self._said:
            self._said.add(names)
            notify(message)


def _is_certain(suspect: Suspect, turn: Turn) -> bool:
    if suspect.counts is None or (turn.streak and turn.streak.latest.is_presumed):
        return False
    is_a_scalar = suspect.name in turn.values
    return bool(suspect.counts.nan) or suspect.role is Role.GRADIENT or is_a_scalar
