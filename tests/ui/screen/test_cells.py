from hypothesis import given
from hypothesis import strategies as st

from graphdbg.text.page import Page, Span, line
from graphdbg.ui.screen.cells import pieces, width_of, wrapped
from graphdbg.ui.screen.view import View


def texts(spans, width):
    return ["".join(piece.text for piece in row) for row in wrapped(pieces(spans), width)]


def test_a_name_goes_to_the_next_row_whole_and_keeps_its_link():
    name = Span("model/layers.12/self_attn/mm:0", "name", ("pt", "x"))
    spans = line("Path   from the input by (", name, "), and on")
    assert texts(spans, 40) == [
        "Path   from the input by",
        "       (model/layers.12/self_attn/mm:0),",
        "       and on",
    ]
    assert [piece.text for piece in wrapped(pieces(spans), 40)[1] if piece.link] == [name.text]


def test_a_name_that_is_longer_than_a_row_breaks_after_a_slash():
    assert texts(line("model/layers.12/self_attn/mm:0"), 20) == [
        "model/layers.12/",
        "self_attn/mm:0",
    ]


@given(st.lists(st.text("ab/ 模", max_size=30), max_size=5), st.integers(2, 30))
def test_nothing_is_lost_and_each_row_fits(parts, width):
    shown = texts(line(*parts), width)
    assert "".join(shown).replace(" ", "") == "".join(parts).replace(" ", "")
    assert all(width_of(row.rstrip(" ")) <= width for row in shown)


def test_wrapped_rows_count_in_the_position():
    view = View("", Page([line("short"), line("word " * 76)]), 20)
    view.resize(20, 10)
    assert (view.position_text(), view.thumb()) == ("1-10 of 20  50%", range(5))
    view.scroll(99)
    assert (view.position_text(), view.thumb()) == ("11-20 of 20  100%", range(5, 10))
