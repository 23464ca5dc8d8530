from graphdbg.backends.shared.names import UniqueNames


def test_a_suffix_never_meets_a_name_that_is_taken():
    take = UniqueNames(["b"]).take
    assert list(map(take, ["a", "a_1", "a", "a", "a_1", "b"])) == [
        "a",
        "a_1",
        "a_2",
        "a_3",
        "a_1_1",
        "b_1",
    ]
