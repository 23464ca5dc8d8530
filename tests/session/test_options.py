import pytest

import graphdbg
from graphdbg.session.options import Options


@pytest.mark.parametrize("option", [{"trace": True}, {"ignore": ["mask"]}])
def test_steps_refuses_what_only_a_guard_can_use(option):
    with pytest.raises(ValueError, match=r"acts only on a guard\. Add guard=True"):
        graphdbg.steps([], **option)


def test_an_option_is_spelt_as_its_user_would_write_it():
    assert Options().spelt("ignore", ["a", "b c"]) == "ignore=['a', 'b c']"
    assert Options(from_shell=True).spelt("ignore", ["a", "b c"]) == "--ignore a --ignore 'b c'"
