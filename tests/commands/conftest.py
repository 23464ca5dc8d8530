import pytest

from tests.support import recorded, started


@pytest.fixture
def run(mini, tmp_path):
    """A run in which loss/Log has one NaN, at [1, 0]."""
    x = mini.placeholder(mini.float32, [2, 2], name="x")
    w = mini.Variable([[1.0], [-1.0]], name="w")
    with mini.name_scope("net"):
        score = mini.matmul(x, w) + 0.5
    with mini.name_scope("loss"):
        loss = mini.reduce_mean(mini.log(score))
    return recorded(started(mini), tmp_path / "dump", loss, {x: [[3, 1], [1, 3]]})[1]
