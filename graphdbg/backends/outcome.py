"""What came of a call: what can be told of it at once, and how to find out the rest."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, runtime_checkable

from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Run
from graphdbg.model.spike import Leap
from graphdbg.model.values import Array, NonFinite

Replaced = Mapping[str, Sequence[Array]]
"""The new value of each execution of some tensors."""


class Role(Enum):
    RESULT = auto()
    """What the call returned, or the loss that it differentiated."""
    GRADIENT = auto()
    STATE = auto()
    """What outlasts the call, such as a weight or an optimizer's moment."""
    HIDING_PLACE = auto()
    """An op that can turn a NaN or an infinity into an ordinary number, such as an argmax."""


class Suspect(NamedTuple):
    name: str
    role: Role
    counts: NonFinite | None = None
    """None if only a replay can tell whether there is a fault."""


def suspects_from(faults: Mapping[str, NonFinite], role: Role) -> list[Suspect]:
    return [Suspect(name, role, counts) for name, counts in faults.items()]


class Update(NamedTuple):
    """One training update, of a program that tests for NaNs before it applies one."""

    is_lost: bool
    """The program skipped the update, or zeroed it, since it was not finite."""
    scale: float | None = None
    """The loss scale, if a scaler made the test. It is needed only of a lost update."""
    owner: Hashable = None
    """Tells apart the scalers or optimizers of one call."""
    is_trial: bool = False
    """It is a sampler's proposal or a line search's try, so that losing it costs no training."""
    is_presumed: bool = False
    """The call has handed its NaN to a loop of the program's, which may or may not drop it."""
    was_dropped: Callable[[], bool] = bool
    """Asked of a presumed loss if the program ends before another call can tell."""


class Reading(NamedTuple):
    """What can be told of a call without a replay. What was not asked for may be left out."""

    suspects: Sequence[Suspect] = ()
    all_finite: bool = False
    """For `Level.ALL`: every selected tensor is finite. False may be a false alarm."""
    values: Mapping[str, Array] = MappingProxyType({})
    """The results that have one element, and the watched tensors, by name."""
    lacks_watched: bool = False
    """Some watched tensors are not among the values, and must be taken from the run."""
    updates: Sequence[Update] = ()
    """In order. Each is in only one reading, though a call with checkpoints has several."""
    gradient_norms: Callable[[], Sequence[Leap]] = tuple
    """Each weight's gradient norm, beside its usual one. It is asked for only at a spike."""
    model: Hashable = None
    """Identifies the model, so that a rebuilt one's loss is not compared with the old one's."""


class Recipe(Protocol):
    """What was kept of a call, from which its run can be made without the program noticing."""

    def run(self, thorough: bool) -> Run:
        """The call as it was. The run may hold more than was selected.

        With `thorough` someone is about to look at it, and completeness matters more than speed.
        """

    def replay(self, replaced: Replaced) -> Run:
        """The call as it would have been with these tensors replaced."""


@runtime_checkable
class Visitable(Protocol):
    """A recipe whose replay runs the program's own Python code again."""

    def visit(self, node: str, visitor: Callable[[], None]) -> bool:
        """Calls the visitor on the replay's stack, just before that node's op, and goes no further.

        False if the replay does not reach the op. What the visitor raises is passed on.
        """


def one_value_each(replaced: Replaced) -> dict[str, Array]:
    """For a recipe that cannot tell a loop's iterations apart."""
    for name, (first, *others) in replaced.items():
        if any(each.shape != first.shape or each.tobytes() != first.tobytes() for each in others):
            raise GraphdbgError(
                f"On this framework {name} can only be given one value for all its iterations. "
                f"Use a constant, or one iteration, as in `{name}[0]`."
            )
    return {name: values[0] for name, values in replaced.items()}


class Outcome:
    """A call that has ended, or at a checkpoint the call so far.

    It stays valid until the thread's next call begins, or if it is not ready, until that ends.
    One that `can_wait` then stays valid during one more call, and is asked again.
    """

    def __init__(
        self,
        read: Callable[[bool], Reading],
        recipe: Recipe,
        *,
        result: Any = None,
        error: BaseException | None = None,
        trouble: Exception | None = None,
        ready: bool = True,
        can_wait: Callable[[], bool] = bool,
        is_routine: bool = False,
        can_replay: bool = True,
        program: Hashable = None,
    ) -> None:
        self._read = read
        self._reading: Reading | None = None
        self.recipe = recipe
        self.result = result
        self.error = error
        """What the bare call would have raised."""
        self.trouble = trouble
        """The debugger's own failure, for which the call was made without capture."""
        self.ready = ready
        """False if it is cheaper to read after the next call, as while a device is at work."""
        self.can_wait = can_wait
        """Whether it is still cheaper to leave it unread, though a later call has ended."""
        self.is_routine = is_routine
        """The error is no fault, as at the end of a dataset."""
        self.can_replay = can_replay
        """False after an error that a replay would only repeat, such as a lack of memory."""
        self.program = program
        """Identifies the function that was called, since two may name their results alike."""

    def read(self, is_last: bool = False) -> Reading:
        """`is_last` says that no call has followed one that was not ready."""
        if self._reading is None:
            self._reading = self._read(is_last)
        return self._reading
