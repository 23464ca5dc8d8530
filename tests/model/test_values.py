import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from graphdbg.model import values

FLOATS = [np.float16, np.float32, np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64])
def test_counts_for_every_inexact_dtype(dtype):
    array = np.array([[1, -np.inf], [np.nan, np.inf]]).astype(dtype)
    assert values.count_non_finite(array) == (1, 1, 1, 1)
    assert values.count_non_finite(array.T).first == 1
    assert not values.all_finite([np.ones(2), array])


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_largest_finite_value_is_no_alarm(dtype):
    array = np.full(9, ml_dtypes.finfo(dtype).max, dtype)
    assert values.all_finite([array, -array]) and values.count_non_finite(array) is None
    assert values.summarize(array).mean == pytest.approx(float(array[0]))


@given(arrays.arrays(np.float32, arrays.array_shapes(min_dims=0, min_side=0, max_side=5)))
def test_chunked_figures_agree_with_numpy(monkeypatch, array):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 4)
    finite = array[np.isfinite(array)].astype(float)
    counts, summary = values.count_non_finite(array), values.summarize(array)
    assert (counts.total if counts else 0) == array.size - finite.size
    assert summary[:3] == ((finite < 0).sum(), (finite == 0).sum(), (finite > 0).sum())
    if finite.size:
        expected = (finite.min(), finite.max(), finite.mean(), finite.std())
        assert summary[3:] == pytest.approx(expected, abs=1e-9 * np.abs(finite).max())
