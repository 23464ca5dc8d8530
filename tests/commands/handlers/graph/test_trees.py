from graphdbg.model.graph import Graph, Node
from graphdbg.model.run import RunBuilder
from tests.support import ask


def run_on(inputs, control=()):
    nodes = [
        Node(name, "Op", tuple(f"{each}:0" for each in used), control if name == "top" else ())
        for name, used in inputs.items()
    ]
    return RunBuilder().build(Graph(nodes), (), {})


DIAMOND = {"x": [], "a": ["x"], "b": ["a"], "top": ["b", "a"], "gate": []}


def test_one_level_by_default():
    assert ask(run_on(DIAMOND), "li top") == "Inputs of top\n|- b\n`- a\n"
    assert ask(run_on(DIAMOND), "lo a:0 -t") == "Recipients of a\n|- [Op] b\n`- [Op] top\n"


def test_a_shared_subtree_is_printed_once_and_control_edges_are_marked():
    assert ask(run_on(DIAMOND, ("gate",)), "li -r -c top").splitlines()[1:] == [
        "|- b",
        "|  `- a (see below)",
        "|- a",
        "|  `- x",
        "`- (control) gate",
    ]


def test_a_loop_and_the_depth_limit():
    run = run_on({"a": ["c"], "b": ["a"], "c": ["b"]})
    assert ask(run, "li -r a").endswith("`- a (see above)\n")
    assert ask(run, "li -r -d 2 a").endswith("`- b ...\n")


def test_a_deep_graph_with_doubled_inputs_stays_linear():
    run = run_on({f"n{k}": [f"n{k - 1}"] * 2 if k else [] for k in range(10_001)})
    lines = ask(run, "li -r -d 20000 n10000").splitlines()
    assert len(lines) == 20_001 and max(map(len, lines)) < 120
    assert lines[10_000].endswith("(10000) n0")
