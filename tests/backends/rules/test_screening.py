from graphdbg.backends.rules.screening import screening
from graphdbg.model.ops import OPS, Meaning, unknown

ADD, SUM = Meaning(OPS["add"], ("x", "x")), Meaning(OPS["sum"], ("x",))


def test_a_chain_is_covered_by_its_end():
    ops = [(ADD, "ab", "c"), (ADD, "cd", "e")]
    assert screening(ops, "e") == (set("abcd"), {"e"})


def test_an_unknown_op_covers_nothing():
    assert screening([(unknown(1), "a", "b")], "ab") == (set(), set())


def test_a_sum_of_nothing_is_finite_so_its_input_must_be_seen_to_have_elements():
    ops = [(ADD, "ab", "c"), (SUM, "c", "d")]
    assert screening(ops, "abcd") == (set("abc"), set("cd"))
    assert screening(ops, "abd") == ({"c"}, {"d"})
