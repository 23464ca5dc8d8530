"""A long listing and a loop's plot, on a recurrence whose state triples at each iteration."""

import numpy as np
import pytest

from graphdbg.model.graph import Graph, Node, Translation
from graphdbg.model.history import History, Point
from graphdbg.model.ops import OPS, Meaning
from graphdbg.model.run import RunBuilder
from tests.support import ask, rows, run_of
from tests.ui.screen.test_window import User

STATE = "encoder/recurrent_layers.3/long_short_term_memory_cell/new_cell_state"


@pytest.fixture(scope="module")
def loop():
    nodes = [
        Node("factor", "unknown"),
        Node(STATE, "mul", ("factor:0",)),
        Node("flat", "reshape", (f"{STATE}:0",)),
        Node("loss", "sum", ("flat:0",)),
    ]
    builder = RunBuilder()
    for k in range(200):
        state = np.array([[-(3.0**k), np.nan if k >= 150 else 1]])
        builder.add("factor", 0, np.array(3.0))
        builder.add(STATE, 0, state)
        builder.add("flat", 0, state.ravel())
    builder.add("loss", 0, np.array(1.0))
    translation = Translation("", lambda node: Meaning(OPS[node.op_type], ()))
    return builder.build(Graph(nodes, None, translation), ["loss:0"], {})


def test_the_full_screen_folds_says_so_and_opens_on_request(loop):
    user = User(loop)
    assert "Folded: 200 views, 200 scalars, 199 iterations. lt -a shows all." in user.text
    assert "_state:0 (iteration 150) +199 more" in user.screen[5]  # the first with a NaN
    assert user.screen[6].endswith("loss:0")
    user.click("200 scalars")
    assert "Folded: 200 views, 398 iterations." in user.text
    user.click("+199 more")
    assert "200 tensors in run #0, of 601" in user.text
    user.enter("lt -a")
    assert "of 601  3%" in user.text and "Folded" not in user.text


def test_a_view_stays_if_its_base_is_not_listed(loop):
    assert len(rows(ask(loop, "lt -n flat --fold views"))) == 202


def test_plain_output_and_files_stay_whole(loop, tmp_path):
    User(loop).enter(f"lt > {tmp_path}/out")
    for text in (ask(loop, "lt", width=60), (tmp_path / "out").read_text()):
        assert len(rows(text)) == 603 and text.count(STATE) == 200


@pytest.mark.parametrize("width", [60, 80, 140])
def test_a_row_is_one_line_also_after_a_resize(loop, width):
    user = User(loop, size=(110, 24))
    user.enter("lt -a")
    user.press("ctrl n")
    user.size = (width, 24)
    assert "…" in user.cursor_row and "state:0 (iteration 150)" in user.cursor_row
    assert all(":0 (iteration" in row for row in user.screen[4:21])
    user.enter(f"/{STATE}")
    assert "(iteration 0)" in user.cursor_row


def test_a_deep_tree_gives_each_node_one_line():
    nodes = [Node(f"{STATE}_{k}", "Op", (f"{STATE}_{k - 1}:0",) * bool(k)) for k in range(16)]
    user = User(RunBuilder().build(Graph(nodes), (), {}))
    user.enter(f"li -r {STATE}_15")
    tree = [row for row in user.screen if "`- " in row]
    assert [row.rpartition("_state_")[2] for row in tree] == list(map(str, range(14, -1, -1)))
    assert "`- (15) encoder/" in tree[-1]


def test_by_magnitude_a_loop_is_shown_at_its_largest(loop):
    first, second = rows(ask(loop, "lt --fold all -s magnitude -r"))[3:]
    assert first.endswith(f"{3.0**199:.4g} mul {STATE}:0 (iteration 199) +199 more")
    assert second.endswith("1 sum loss:0")


def test_magnitudes_are_of_finite_elements_and_those_with_none_come_last():
    values = {"text": "a", "int": np.int8([-128, 3]), "mask": [-np.inf, 2], "complex": [3 + 4j]}
    run = run_of({**values, "empty": []})
    assert [row.split()[-3:] for row in rows(ask(run, "lt -s magnitude"))[2:5]] == [
        ["2", "Op", "mask:0"],
        ["5", "Op", "complex:0"],
        ["128", "Op", "int:0"],
    ]


def test_plot_draws_a_loop_over_its_iterations(loop):
    text = ask(loop, f"plot {STATE} --statistic min")
    assert f"= {-(3.0**199):.6g} at 199; not finite first at 150" in text
    assert "Over the iterations of run #0." in text


def test_a_history_over_runs_comes_first_unless_iterations_are_asked_for(loop):
    history = History()
    history.series("factor:0").points = [Point(1, 5.0), Point(2, 6.0)]
    assert "= 6 at 2" in ask(loop, "plot factor", history=history)
    assert "= 3 at 199" in ask(loop, "plot -i factor", history=history)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("lt --fold weights", "views,scalars,iterations"),
        ("lt -a --fold all", "either -a or --fold"),
        ("plot -i loss", "has only one value"),
    ],
)
def test_mistakes(loop, typed, message):
    assert message in ask(loop, typed)
