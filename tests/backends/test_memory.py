"""What an adapter holds on to after a run."""

import pytest

import graphdbg
from tests.backends.kits import KITS, TRAINING_KITS
from tests.support import left_for_the_collector

ALL_KITS = KITS | TRAINING_KITS


@pytest.mark.parametrize("framework", ALL_KITS)
@pytest.mark.parametrize("way", ["guard", "watch", "record", "run -t 99", "run -f has_inf_or_nan"])
def test_a_healthy_run_is_freed_without_the_garbage_collector(framework, way, tmp_path):
    """Or dozens of copies of the weights would pile up between two collections."""
    kit = ALL_KITS[framework]()
    if way.startswith("run"):
        stand_in = graphdbg.wrap(kit.target, commands=[way])
    elif way == "record":
        stand_in = graphdbg.record(kit.target, tmp_path)
    else:
        stand_in = graphdbg.guard(kit.target, watch=[kit.weights] if way == "watch" else [])

    def steps():
        for _ in range(3):
            kit.step(stand_in, [1, 2])

    steps()
    assert left_for_the_collector(steps) == []
