"""How a step is watched in each mode."""

from dataclasses import dataclass, replace

from graphdbg.backends.modes import Guard, Mode, Strategies
from graphdbg.model.run import Selection


@dataclass(frozen=True)
class Strategy:
    checks: bool = True
    traces: bool = False
    """Every op goes through the tracer as it runs. Otherwise a replay gives the run."""
    keeps_all: bool = False
    """As far as memory allows."""
    screens: bool = False
    is_timed: bool = False
    is_judged_at_the_end: bool = True
    reports_each_skip: bool = False
    keeps_weights: bool = False
    """Any step may be replayed after its update."""
    shows_each_update: bool = False

    @property
    def follows_losses(self) -> bool:
        return self.keeps_weights or self.shows_each_update


class _Strategies(Strategies[Strategy]):
    def skip(self) -> Strategy:
        return Strategy(checks=False)

    def capture(self, selection: Selection, thorough: bool) -> Strategy:
        return _CAPTURE

    def profile(self) -> Strategy:
        return Strategy(traces=True, is_timed=True)

    def screen(self, selection: Selection) -> Strategy:
        return Strategy(screens=True)

    def screen_symptoms(self, selection: Selection) -> Strategy:
        return Strategy()

    def screen_results(self) -> Strategy:
        return Strategy(keeps_weights=True)

    def guard(self) -> Strategy:
        return Strategy(is_judged_at_the_end=False)

    def guard_tracing(self) -> Strategy:
        return Strategy(traces=True, is_judged_at_the_end=False)


_CAPTURE = Strategy(traces=True, keeps_all=True)


def strategy_for(mode: Mode) -> Strategy:
    strategy = mode.choose(_Strategies())
    strategy = _CAPTURE if mode.watch and not strategy.is_timed else strategy
    if isinstance(mode, Guard) and mode.spikes:
        strategy = replace(strategy, shows_each_update=True)
    is_warning = isinstance(mode, Guard) and mode.warns
    return replace(strategy, reports_each_skip=True) if is_warning else strategy
