import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphdbg import GraphdbgError
from graphdbg.commands.shell import syntax


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("pt a:0[1, :] -a", ["pt", "a:0[1, :]", "-a"]),
        ('pt "my node"[0]', ["pt", "my node[0]"]),
        ("""ev 'a "b"' x.astype('f')""", ["ev", 'a "b"', "x.astype('f')"]),
        ("ev `my node:0`+1", ["ev", "`my node:0`+1"]),
        (r'save "C:\dumps"', ["save", r"C:\dumps"]),
    ],
)
def test_words(typed, words):
    assert [word.text for word in syntax.split(typed)] == words


@given(st.lists(st.text().filter(lambda word: word != "--")))
def test_any_words_can_be_typed(words):
    assert [word.text for word in syntax.split(syntax.unsplit(words))] == words


def test_slices_are_numpys():
    assert syntax.parse_index("[-1, ::-2, ..., 0:3, None]") == (
        -1, slice(None, None, -2), ..., slice(0, 3), None,
    )  # fmt: skip


@pytest.mark.parametrize("text", ["[a]", "[1,,2]", "[1:2:3:4]", "[__import__('os')]"])
def test_a_slice_is_never_evaluated(text):
    with pytest.raises(GraphdbgError, match="Cannot read the slice"):
        syntax.parse_index(text)
