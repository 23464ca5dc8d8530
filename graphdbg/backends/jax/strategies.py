"""For each mode, what is done besides the program's own call."""

from dataclasses import dataclass

from graphdbg.backends.modes import Mode, Strategies
from graphdbg.model.run import Selection


@dataclass(frozen=True)
class Strategy:
    keeps: bool = True
    """Whether there can be a replay."""
    guards: bool = False
    screens: bool = False
    is_timed: bool = False


_GUARDING = Strategy(guards=True)


class _Strategies(Strategies[Strategy]):
    """Every run comes from a replay, so all that capture it are alike, and exact."""

    def skip(self) -> Strategy:
        return Strategy(keeps=False)

    def capture(self, selection: Selection, thorough: bool) -> Strategy:
        return Strategy()

    def profile(self) -> Strategy:
        return Strategy(is_timed=True)

    def screen(self, selection: Selection) -> Strategy:
        return Strategy(screens=True)

    def screen_results(self) -> Strategy:
        return Strategy()

    def guard(self) -> Strategy:
        return _GUARDING


_STRATEGIES = _Strategies()


def strategy_for(mode: Mode) -> Strategy:
    return mode.choose(_STRATEGIES)
