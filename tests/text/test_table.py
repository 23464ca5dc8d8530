import pytest

from graphdbg.text.page import Span, line_width, plain
from graphdbg.text.shortening import shortened, shortened_line
from graphdbg.text.table import Column, small_table, table

COLUMNS = [
    Column("Size", True, drop=2),
    Column("Dtype", drop=1),
    Column("Name", shortens=True),
    Column("NaN", True),
]
NAME = "model.layers.12.self_attn.q_proj/mm:0"
ROWS = [["12kB", "bfloat16", Span(NAME, "name", ("pt", NAME)), "3"], ["4B", "int32", "n:0", ""]]


@pytest.mark.parametrize(
    ("width", "row"),
    [
        (None, f"12kB  bfloat16  {NAME}    3"),
        (58, f"12kB  bfloat16  {NAME}    3"),
        (54, "12kB  bfloat16  model.layers.12.…attn.q_proj/mm:0    3"),
        (36, "bfloat16  model.laye…_proj/mm:0    3"),
        (20, "model.l…oj/mm:0    3"),
    ],
)
def test_a_row_gives_up_its_least_useful_parts_first(width, row):
    lines = small_table(COLUMNS, ROWS, width)
    assert plain(lines[1]) == row
    assert [span.link for span in lines[1] if span.link] == [("pt", NAME)]


def test_rows_that_were_not_measured_fit_too():
    def cells(row):
        return ["1234567890" if row == 1 else "1", "x" * (90 if row in (1, 2) else 5)]

    _, rows = table([Column("n"), Column("Name", shortens=True)], 5000, cells, width=40)
    assert [line_width(each) for each in rows[:3]] == [8, 40, 40]


def test_a_layer_keeps_its_number():
    name = "backward/model/layers.20/post_attention_layernorm/mul:0"
    assert shortened(name, 42) == "backward/model/layers.20…n_layernorm/mul:0"


def test_wide_characters_count_as_two_cells():
    assert shortened("模型的第十二层权重", 10) == "模型…权重"


def test_the_longest_part_of_a_cell_gives_way():
    spans = [Span(NAME), Span(" (iteration 3)")]
    assert plain(shortened_line(spans, 31)) == "model.la…roj/mm:0 (iteration 3)"
