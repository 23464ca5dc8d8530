"""All that is known of a step, for its check and its recipe."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphdbg.backends.torch import private
from graphdbg.backends.torch.check.candidates import UNCERTAIN_ROLES, Candidate, Role, Update
from graphdbg.backends.torch.check.grad_norms import Norms
from graphdbg.backends.torch.check.grad_scaler import Scaling
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.graph.names import Names, variables_on
from graphdbg.backends.torch.graph.raised import MOST_QUESTIONS
from graphdbg.backends.torch.integrations.trainers import Position
from graphdbg.backends.torch.intercept.call_log.log import CallLog, Entry, External
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.backends.torch.replay.trace.traced import Traced
from graphdbg.backends.torch.replay.trace.versions import Value
from graphdbg.model.spike import Leap

_MOST_LOSSES = 1024


class Evidence:
    def __init__(
        self,
        log: CallLog,
        fetch_names: Sequence[str],
        in_reach: Callable[[], Iterable[tuple[str, Any]]],
        stack: CallStack,
        earlier: EarlierSteps,
    ) -> None:
        self.log, self.fetch_names, self.stack = log, fetch_names, stack
        self._in_reach = in_reach
        self._earlier = earlier
        self.position = Position()
        self.gradient_norm: float | None = None
        self.measured: list[Any] = []
        """The weights that have an entry in `norms`."""
        self.norms: Norms = {}
        self.has_loose_answers = True
        """Whether the program may use values that are not among the step's results."""
        self.live: Traced | None = None
        self.drivers: dict[int, Any] = {}
        """Modules that were called, and of which only the parts are in the call log."""
        self.optimizers: dict[int, Any] = {}
        self.saw_optimizer = False
        self.notes: list[str] = []
        self.sums_losses = False
        """Whether its backward passes are micro-batches, whose losses make one."""
        self.is_of_keras = False
        """Whether it is a model's own step, whose results are made by ops that nobody named."""
        self.exchanges = False
        """Whether values came from other processes in ways that a replay leaves out."""
        self.earlier_losses: list[float] = []
        """Of the part of a long step that has been forgotten."""
        self.made_feeds: set[str] = set()
        """The names of the arguments that calls in the call log have made."""
        self.felt: list[Candidate] = []
        """Losses and results."""
        self.restart()

    def restart(self) -> None:
        self.earlier_losses = [*self.earlier_losses, *self.losses()][-_MOST_LOSSES:]
        self.felt = []
        self.feeds: list[External] = []
        self.suspects: list[Candidate] = []
        self.updates: list[Update] = []
        self.passes: dict[Entry, int] = {}
        """For each backward pass, which one it is since the last update."""
        self.pass_ends: list[int] = []
        """And the length of the live trace when it ended."""
        self.scaling = Scaling(self._earlier)
        self.overflowed: list[tuple[Any, Value]] = []
        """In a live trace, each weight with its gradient, if the scaler has skipped the update."""
        self.asked: deque[Candidate] = deque(maxlen=MOST_QUESTIONS)
        """The last tensors whose values Python code has looked at."""
        self.is_undecided = False
        """A module gave only integers, and nothing has looked inside it."""
        self.weights_changed = self.took_a_fault = self.returned_a_fault = False

    def forget_doubts(self) -> None:
        """A replay has cleared them, and need not be made again at the end of the step."""
        self.suspects = [each for each in self.suspects if each.role not in UNCERTAIN_ROLES]
        self.is_undecided, self.scaling.was_examined = False, True

    def feed_name(self, tensor: Any) -> str:
        """An earlier step's argument loses its name to one that this step has made from it."""
        name = self.log.feed_name(tensor)
        return "" if name in self.made_feeds and self.log.made(tensor) is None else name

    def losses(self) -> list[float]:
        return [x.number for x in self.felt if x.role is Role.LOSS and x.number is not None]

    def gradient_norms(self) -> list[Leap]:
        names = self.names()
        return list(
            self._earlier.norms.compare(self.norms, {id(x): names.of(x) for x in self.measured})
        )

    def names(self) -> Names:
        states = self.log.snapshots
        roots = [*self.drivers.values(), *(state.root for state in states)]
        optimizers = [
            *self.optimizers.values(),
            *(x.update.optimizer for x in self.suspects if x.update),
        ]
        with private.Quiet():
            reach = [*self._in_reach(), *variables_on(sys._getframe())]
            reach += [("model", self.position.model)] * (self.position.model is not None)
            names = Names(roots, optimizers, reach)
            for module, name, held, _ in (each for state in states for each in state.buffers()):
                if held:
                    names.add_buffer(held.tensor, module, name)
        return names
