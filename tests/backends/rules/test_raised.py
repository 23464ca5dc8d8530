import numpy as np
import pytest

from graphdbg.backends.rules.raised import with_raise
from tests.support import run_of


@pytest.mark.parametrize(
    ("error", "tested", "inputs"),
    [
        (AssertionError(), None, ("bad:0",)),
        (ValueError("the loss is NaN"), None, ("bad:0",)),
        (KeyError("labels"), None, ()),
        (AssertionError(), ["good:0"], ("good:0",)),
    ],
)
def test_the_last_node_is_the_line_that_raised(error, tested, inputs):
    with pytest.raises(type(error)):
        raise error  # the raise
    run = with_raise(run_of({"bad": np.nan, "good": 1.0}), error, tested)
    node = run.node(run.error.node)
    assert (node.inputs, run.error.type) == (inputs, type(error).__name__)
    assert run.graph.source_line(node.location).endswith("# the raise")
