from graphdbg.commands.registry import console_for
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.run_source import EventFiles
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.formats.events.reader import LogFolder
from tests.support import ask, console_on, rows


def test_the_outermost_scopes_with_counts_edges_and_marks(run):
    lines = rows(ask(run, "graph"))
    assert lines[lines.index("net/ 3 nodes") :] == [
        "net/ 3 nodes",
        "from x, w/",
        "to loss/",
        "loss/ 3 nodes nan/inf in 2",
        "from net/",
    ]


def test_a_scope_opens_by_its_link(run):
    console = console_on(run)
    link = next(s.link for line in console.execute("graph") for s in line if s.text == "loss/")
    lines = rows(console.follow(link).text())
    assert lines[:4] == ["graph > loss 3 nodes", "Log Log nan/inf", "from net/", "to Mean"]
    assert "Did you mean loss" in ask(run, "graph los")


def test_on_event_files_there_is_a_graph_but_no_run(run, tmp_path):
    source = EventFiles(LogFolder(tmp_path))
    source.graph = run.graph
    console = console_for(Context(Stop(Reason.DUMP), source))
    assert not any(console.execute(typed).failed for typed in ("graph", "ni x", "lo x"))
    assert "Event files hold no run" in console.execute("why").text()
