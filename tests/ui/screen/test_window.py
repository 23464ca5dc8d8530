from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from urwid import testing
from wcwidth import wcswidth

from graphdbg.commands.state.resume import Advance
from graphdbg.commands.state.stop import Reason
from graphdbg.model.graph import Frame, Graph, Node
from graphdbg.model.run import RunBuilder
from graphdbg.ui.command_history import CommandHistory
from graphdbg.ui.screen.window import Window
from tests.support import ask, console_on, run_of


def snapshot(name):
    return (Path(__file__).parent / "snapshots" / f"{name}.txt").read_text("utf-8").rstrip("\n")


def small_run():
    stack = (Frame("/src/模型.py", 1, "build"),)
    nodes = [Node("得分", "Add", stack=stack), Node("log", "Log", ("得分:0",), stack=stack)]
    builder = RunBuilder()
    builder.add("得分", 0, np.float32([1, -1, 1, 4]))
    builder.add("log", 0, np.float32([0, np.nan, 0, 2]))
    run = builder.build(Graph(nodes, {"/src/模型.py": ["y = log(得分)  # 对数"]}), ["log:0"], {})
    run.number = 7
    return run


class User:
    def __init__(self, run=None, size=(80, 24), stop=Reason.END):
        self.size = size
        self.resumed, self.tracked = [], []
        console = console_on(run or small_run(), stop)
        self.window = Window(
            console, CommandHistory(), size, self.resumed.append, self.tracked.append
        )

    @property
    def screen(self):
        return [row.rstrip() for row in testing.render_text(self.window, self.size, focus=True)]

    @property
    def text(self):
        return "\n".join(self.screen)

    @property
    def cursor_row(self):
        return next(row for row in self.screen if row.startswith(">"))

    def press(self, *keys):
        testing.press(self.window, self.size, *keys)

    def enter(self, typed):
        self.press(*typed, "enter")

    def click(self, text, button=1):
        row = next(k for k, each in enumerate(self.screen) if k and text in each)
        column = wcswidth(self.screen[row].partition(text)[0])
        testing.click(self.window, self.size, column, row, button=button)

    def styled(self, attribute):
        runs = testing.render_runs(self.window, self.size, focus=True)
        return [text for row in runs for name, text in row if name == attribute]


def test_snapshot_of_a_narrow_screen():
    assert User(size=(80, 10)).text == snapshot("narrow")


def test_snapshot_with_the_side_pane():
    user = User(size=(120, 22))
    user.press("tab", "down")
    assert user.text == snapshot("wide")


@pytest.mark.parametrize(
    ("stop", "bar"),
    [(Reason.END, "bar-end"), (Reason.HIT, "bar-alarm"), (Reason.ERROR, "bar-alarm")],
)
def test_the_title_says_why_it_stopped(stop, bar):
    assert f"{stop.value}: run #7" in User(stop=stop).styled(bar)[0]


@pytest.mark.parametrize("typed", ["ni -t log", "pt log -s", "ri"])
def test_it_shows_what_the_plain_front_end_prints(typed):
    user = User(size=(100, 24))
    user.enter(typed)
    expected = ask(small_run(), typed).splitlines()
    assert [row[1:] for row in user.screen[2 : 2 + len(expected)]] == expected


def test_links_by_mouse_and_walking_back_and_forth():
    user = User()
    user.click("log:0")
    assert "first at [1]" in user.text and "nan" in user.styled("bad")
    user.click("node_info")
    user.click("得分:0")
    assert "Node 得分" in user.text
    user.enter("prev")
    user.click(" < ")
    assert "first at [1]" in user.text
    user.press("meta right")
    assert "Node log" in user.text


def test_every_link_can_be_reached_by_keyboard():
    user = User()
    user.press("tab")
    reached = set()
    for _ in range(6):
        reached.update(user.styled("strong chosen") + user.styled("name chosen"))
        user.press("right")
    assert reached == {"#", "Size", "Op type", "Tensor", "得分:0", "log:0"}
    user.press("enter")
    assert "pt 得分:0" in user.screen[-3]
    user.press("f3")
    assert "Node 得分" in user.text


def test_scrolling_keeps_the_ruler_and_tells_the_indices():
    user = User(run_of({"a": np.arange(6000).reshape(2000, 3)}))
    user.enter("pt a -a")
    user.press("page down")
    assert "[16, 0] to [32, 0]" in user.screen[-3]
    user.click("[20, 0]", button=5)
    assert "[19, 0] to" in user.screen[-3]
    user.press("end")
    assert user.screen[3].split()[:3] == ["0", "1", "2"] and "[1999, 0]  100%" in user.screen[-3]
    user.enter("lt")
    user.enter("prev")
    assert "100%" in user.screen[-3]
    user.press("home")
    assert "[0, 0] to" in user.screen[-3]


def test_going_to_an_element_and_to_each_bad_one_in_an_elided_tensor():
    array = np.zeros((500, 100), np.float32)
    array[300, 41], array[420, 0] = np.nan, np.inf
    user = User(run_of({"a": array}))
    user.enter("pt a")
    for index, value in [("[300, 41]", "nan"), ("[420, 0]", "inf"), ("[300, 41]", "nan")]:
        user.press("ctrl n")
        assert f"Not finite: {index}" in user.text and value in user.cursor_row
    user.enter("@[-1, 99]")
    assert "[499, 9" in user.cursor_row
    user.enter("@7,200")
    assert "outside the shape (500, 100)" in user.text


def test_search_marks_matches_and_goes_round():
    user = User(run_of({f"n{k}": 0 for k in range(200)}))
    for typed, expected in [("/n1?77", "n77:0"), ("/", "n177:0"), ("/", "n77:0")]:
        user.enter(typed)
        assert expected in user.cursor_row and user.styled("marked") == [expected[:-2]]
    user.enter("/zzz")
    assert "Nothing here matches zzz" in user.text


def test_search_unfolds_a_list_to_find_a_folded_row():
    user = User(run_of({"vector": [1, 2], **{f"n{k}": 0 for k in range(600)}}))
    user.enter("lt")
    user.enter("/vector")
    assert "Folded: 600 scalars" in user.text
    user.enter("/n577")
    assert "n577:0" in user.cursor_row and "Folded" not in user.text


def test_history_by_prefix_and_completion():
    user = User()
    for typed in ("pt log", "ni log", "pt 得分"):
        user.enter(typed)
    user.press(*"pt", "up", "up")
    assert user.screen[-2] == "graphdbg> pt log"
    user.press("ctrl u", *"print_", "tab")
    assert "print_feed  print_source  print_tensor" in user.text
    user.press("t", "tab", "l", "tab")
    assert user.screen[-2] == "graphdbg> print_tensor log:0"


def test_mouse_switch_run_and_end_of_input():
    user = User()
    user.enter("mouse off")
    assert user.tracked == [False] and "mouse off" in user.text
    user.enter("run -t 3")
    user.press("ctrl d")
    assert user.resumed == [Advance(times=3), None]


def test_a_resize_lays_a_tensor_out_again():
    user = User(run_of({"a": np.arange(100)}), size=(130, 24))
    user.enter("pt a")
    assert "[20]" in user.text and "[10]" not in user.text
    user.size = (70, 24)
    assert "[10]" in user.text


def test_only_the_visible_rows_of_a_huge_tensor_are_made():
    run = run_of({"a": np.broadcast_to(np.int8(3), (10**6, 10**6))}, counted={})
    user = User(run)
    user.enter("pt a -a")
    user.press("end")
    assert "[999999, 9999" in user.cursor_row


KEYS = ["tab", "enter", "up", "down", "left", "right", "page up", "page down", "end", "home"]


@given(
    st.tuples(st.integers(1, 130), st.integers(1, 30)),
    st.lists(
        st.sampled_from([*KEYS, "ctrl n", "f1", "f3", "f4", "/", "得", "meta left"]), max_size=12
    ),
)
def test_any_keys_at_any_size_fill_the_screen_exactly(size, keys):
    user = User(size=size)
    for key in keys:
        user.press(key)
        rows = testing.render_text(user.window, size, focus=True)
        assert (set(map(wcswidth, rows)), len(rows)) == ({size[0]}, size[1])
