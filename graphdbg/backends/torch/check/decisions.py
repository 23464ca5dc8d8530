"""Ops that make integers or truth values of floats, where a NaN would leave no trace."""

from types import FrameType
from typing import Any

from torch.distributions import constraints, distribution

from graphdbg.backends.rules.hidden_nans import Hidden, element_of_dtype, hidden_by
from graphdbg.backends.shared.callers import programs_frame
from graphdbg.backends.torch import measuring, private, tensors
from graphdbg.backends.torch.check.candidates import Candidate, Purpose
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.intercept.function_traits import Traits
from graphdbg.model.ops import OPS

_DISTRIBUTIONS = (constraints.__file__, distribution.__file__)
_MOST_BYTES_WAITING = 1 << 24


class Decisions:
    """Probes their inputs. On a device a few wait for each other, so that one launch will do."""

    def __init__(self, earlier: EarlierSteps) -> None:
        self._earlier = earlier
        self.found: list[Candidate] = []
        self.nan_taken_at = ""
        """The line at which a NaN became a Python number, whose use nothing can follow."""
        self._waiting: list[tuple[Candidate, int]] = []
        """Each still holds the input itself, of which this is the version."""

    def note(self, traits: Traits, args: Any, result: Any, frame: FrameType) -> bool:
        """Inside `Quiet`. Returns whether the call has made a decision.

        Those of `torch.distributions` are left out: they test its arguments, and raise at a NaN.
        """
        if frame.f_code.co_filename.startswith(_DISTRIBUTIONS):
            return False
        results = tensors_in(args[0] if traits.name == "setitem" else result)
        if not results or results[-1].is_floating_point() or results[-1].is_complex():
            return False
        parts = [part for each in tensors_in(args) for part in tensors.float_parts(each)]
        if all(map(tensors.is_usual, parts)) and measuring.are_finite(parts):
            return bool(parts)
        op = OPS["cast" if traits.is_a_cast else "compare"]
        hidden = hidden_by(op, element_of_dtype(str(results[-1].dtype)))
        frame = programs_frame(frame)
        line = frame.f_code.co_filename, frame.f_lineno
        hidden &= ~self._earlier.harmless.get(line, Hidden.NOTHING)
        for each in parts:
            self.found.append(
                Candidate(Purpose.DECIDED, each, traits.name, line=line, hidden=hidden)
            )
            self._waiting.append((self.found[-1], private.version_of(each)))
        can_wait = not self._earlier.overwrite_decided and all(map(tensors.identity, parts))
        if not can_wait or sum(x.tensor.nbytes for x, _ in self._waiting) > _MOST_BYTES_WAITING:
            self.probe()
        return True

    def probe(self) -> list[Candidate]:
        """Inside `Quiet`. Gives them all, each with a scalar that shows what it hid."""
        waiting, self._waiting = self._waiting, []
        with_infinities = any(Hidden.INFINITY in each.hidden for each, _ in waiting)
        probes = measuring.magnitudes([each.tensor for each, _ in waiting], with_infinities)
        for (each, version), probe in zip(waiting, probes, strict=True):
            if version != private.version_of(each.tensor):  # only a replay can tell now
                self._earlier.overwrite_decided, probe = True, probe * float("nan")
            each.tensor = probe
        return self.found
