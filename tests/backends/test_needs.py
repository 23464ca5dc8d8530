import re

from graphdbg.backends.needs import NOTHING, Level, Needs
from graphdbg.model.run import EVERYTHING, Selection

SOME = Selection(node_name=re.compile("head"))


def test_merging_loses_no_need():
    guard = Needs(Level.SYMPTOMS, exact=True, trace=True, gradient_norms=True)
    both = guard | Needs(keep=True, waits=True, selection=SOME)
    assert both == Needs(
        Level.SYMPTOMS, exact=True, trace=True, gradient_norms=True, keep=True, waits=True
    )
    assert both.selection == EVERYTHING


def test_an_observer_that_needs_nothing_does_not_widen_the_selection():
    recording = Needs(keep=True, selection=SOME)
    assert recording | NOTHING == NOTHING | recording == recording
