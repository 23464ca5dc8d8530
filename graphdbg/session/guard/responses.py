"""What the guard does at a fault: raise, warn and carry on, or open the prompt."""

import weakref
from collections.abc import Callable

from graphdbg.session.guard import NumericsError
from graphdbg.session.guard.examined import Examined
from graphdbg.session.guard.tally import Tally
from graphdbg.system.notices import notify

Write = Callable[[Examined], NumericsError]
"""Dumps the run, and gives the error that tells of it."""


class Raise:
    """The default, on which the other two build."""

    ends_the_step = True
    goes_on = False

    def __init__(self, write: Write) -> None:
        self._write = write

    def to_fault(self, fault: Examined) -> None:
        raise self._write(fault)

    def to_spike(self, spike: Examined) -> None:
        self.to_fault(spike)

    def to_unexplained(self, number: int, names: str, message: str) -> None:
        """For a fault whose run could not be replayed."""
        raise NumericsError(message)

    def to_error(self, error: BaseException, fault: Examined) -> None:
        """For the program's own error, which is raised in any case."""
        error.add_note(f"graphdbg: {self._write(fault)}")

    def counts_unexamined(self, number: int, spiking: str | None = None) -> bool:
        """Whether the run is taken for a repeat of an earlier fault, and needs no replay."""
        return False

    def count(self, fault: Examined) -> None:
        """Takes a fault that the user has been shown in another way."""

    def close(self) -> None:
        pass


class OpenPrompt(Raise):
    ends_the_step = False

    def __init__(self, write: Write, serve: Callable[[Examined], None]) -> None:
        super().__init__(write)
        self._serve = serve

    def to_fault(self, fault: Examined) -> None:
        self._write(fault)
        self._serve(fault)

    def to_error(self, error: BaseException, fault: Examined) -> None:
        super().to_error(error, fault)
        self._serve(fault)


class Warn(Raise):
    ends_the_step = False
    goes_on = True

    def __init__(self, write: Write) -> None:
        super().__init__(write)
        self._tally = Tally()
        weakref.finalize(self, self._tally.sum_up)

    def to_fault(self, fault: Examined) -> None:
        if self._tally.add(fault.report):
            self._tell(fault)

    def to_spike(self, spike: Examined) -> None:
        self._tell(spike)

    def to_unexplained(self, number: int, names: str, message: str) -> None:
        if self._tally.add_unexplained(names, number):
            notify(message)

    def counts_unexamined(self, number: int, spiking: str | None = None) -> bool:
        if spiking is None:
            return self._tally.add_unexamined(number)
        return not self._tally.add_spike(spiking, number)

    def count(self, fault: Examined) -> None:
        self._tally.add(fault.report)

    def close(self) -> None:
        self._tally.sum_up()

    def _tell(self, fault: Examined) -> None:
        error = self._write(fault)
        if error.dump_path:
            self._tally.root = error.dump_path.parent
        notify(f"{error}\nThe program goes on. Repeats of this origin are only counted.")
