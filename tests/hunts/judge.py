"""A hunt applies `guard` to its program. `# origin: WORDS` marks the line and its cause."""

import inspect
import re

import pytest

import graphdbg
from graphdbg.analysis.nan.diagnosis import diagnose
from graphdbg.analysis.nan.report import Report


def hunts_in(names):
    hunts = [hunt for name, hunt in names.items() if name.startswith("hunt_")]
    return pytest.mark.parametrize("hunt", hunts, ids=lambda hunt: hunt.__name__[5:])


def judge(hunt, root, *arguments, by_line=True, **options):
    """Without `by_line`, the node to blame is the one named origin."""
    lines, first = inspect.getsourcelines(hunt)
    marks = [
        (n, m[1]) for n, text in enumerate(lines, first) if (m := re.search("# origin: (.*)", text))
    ]
    try:
        hunt(lambda target: graphdbg.guard(target, dump_root=root, **options), *arguments)
    except graphdbg.NumericsError as error:
        answer = Report(diagnose(graphdbg.open_dump(root).latest)).as_json()
        assert answer == error.details and marks, error.report
        found = [answer, *answer["other_origins"]]
        assert len(found) == len(marks), error.report
        for finding, (line, words) in zip(found, marks, strict=True):
            origin = finding["origin"]
            assert words in finding["cause"], error.report
            if by_line:
                assert (origin["file"], origin["line"]) == (inspect.getfile(hunt), line), (
                    error.report
                )
            else:
                assert "origin" in origin["node"].rpartition("/")[2], error.report
    else:
        assert not marks, "no alarm"
