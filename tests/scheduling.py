"""A pytest plugin that decides which tests run together, in what order, and which not again."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--passed-before",
        metavar="FILE",
        type=Path,
        help="leave out the tests that this file lists, and add to it those that pass",
    )


def _name(node_id):
    """Without the group that xdist appends."""
    start, _, group = node_id.rpartition("@")
    return start if start and "]" not in group else node_id


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    path = config.getoption("passed_before")
    if path and path.exists():
        passed = set(path.read_text("utf-8").splitlines())
        again = [x for x in items if x.nodeid in passed and not x.get_closest_marker("twice")]
        config.hook.pytest_deselected(items=again)
        left_out = set(again)
        items[:] = [item for item in items if item not in left_out]
    # Otherwise one worker would finish a slow test while the other has nothing left to do.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs.values()
        if any(definitions[-1].scope == "module" for definitions in fixtures):
            # They go to one worker, so that the fixture is built once.
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


def pytest_terminal_summary(terminalreporter, config):
    path = config.getoption("passed_before")
    if path and not hasattr(config, "workerinput"):
        reports = terminalreporter.stats.get("passed", ())
        with path.open("a", encoding="utf-8") as file:
            file.writelines(f"{_name(report.nodeid)}\n" for report in reports)
