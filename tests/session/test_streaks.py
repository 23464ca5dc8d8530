import pytest

from graphdbg.backends.outcome import Update
from graphdbg.session.streaks import Streaks
from tests.support import run_of

LOST, GOOD = Update(is_lost=True), Update(is_lost=False)


def looks(streaks, readings):
    found = (streaks.count("step", each) for each in readings)
    return [each.length for each in found if each and each.needs_a_look]


def test_a_streak_is_looked_into_each_time_it_doubles():
    assert looks(Streaks(), [[LOST]] * 70) == [8, 16, 32, 64]


def test_a_call_of_several_steps_cannot_jump_over_a_look():
    assert looks(Streaks(), [[LOST] * 5] * 8) == [10, 20, 35]


def test_a_good_update_ends_only_its_own_owners_streak():
    other = Update(is_lost=False, owner="generator")
    assert looks(Streaks(), [[LOST, other]] * 8) == [8]
    assert looks(Streaks(), [[LOST] * 7, [GOOD]] * 8) == []


@pytest.mark.parametrize(
    ("updates", "is_bad"),
    [
        ([LOST] * 2, False),
        ([LOST] * 3, True),
        ([GOOD, *[LOST] * 7], False),
        ([GOOD, *[LOST] * 8], True),
    ],
)
def test_which_endings_are_a_failure_to_recover(updates, is_bad):
    assert Streaks().count("step", updates).is_a_bad_ending == is_bad


def test_only_a_scale_that_falls_excuses_an_overflow():
    falling, fixed = run_of({}), run_of({})
    Streaks().count("step", [Update(True, 64.0), Update(True, 32.0)]).mark(falling)
    Streaks().count("step", [Update(True, 64.0)] * 2).mark(fixed)
    assert (falling.skipped.scale, falling.skipped.in_a_row, falling.notes) == (32, 2, ())
    assert fixed.skipped is None and "stays at 64" in fixed.notes[0]
