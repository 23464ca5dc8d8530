import numpy as np
import pytest

from graphdbg.backends.rules.reconcile import reconcile
from tests.support import run_of

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("replayed", "real", "shown", "unreproduced", "note"),
    [
        ([1, 2], [1, 2.5], [1, 2.5], (), None),
        ([NAN, 2], [1, NAN], [NAN, 2], (), None),
        ([1, 2], [1, INF], [1, INF], ("y:0",), "does not show the real run's fault in y:0"),
        ([INF, 2], [NAN, 2], [NAN, 2], ("y:0",), "does not show the real run's fault in y:0"),
        ([NAN, 2], [1, 2], [1, 2], (), "has a fault in y:0; the real run had none"),
    ],
)
def test_a_result_is_the_real_one(replayed, real, shown, unreproduced, note):
    run = run_of({"x": [7.0], "y": np.float32(replayed)})
    run = reconcile(run, {"y:0": np.float32(real)}, "Kernels are fused.")
    np.testing.assert_array_equal(run.tensor("y"), shown)
    assert run.tensor("x") == 7 and run.unreproduced == unreproduced
    assert bool(run.non_finite) != np.isfinite(shown).all()
    if note:
        assert note in run.notes[0] and run.notes[0].endswith("Kernels are fused.")
    else:
        assert not run.notes
