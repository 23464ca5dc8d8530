import ml_dtypes
import numpy as np
import pytest

import graphdbg
from graphdbg.analysis.filters import Filters, matches
from tests.support import run_of


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([1, np.nan], ml_dtypes.float8_e4m3fn), True),
        (np.array(np.inf, ml_dtypes.bfloat16), True),
        (np.array([complex(0, np.inf)]), True),
        (np.float32(3e38), False),
        (np.array([b"nan"], object), False),
        (np.array([True]), False),
        (np.zeros((0, 3)), False),
        (None, False),
        (object(), False),
    ],
)
def test_has_inf_or_nan_takes_anything(value, expected):
    assert graphdbg.has_inf_or_nan(None, value) is graphdbg.has_nan_or_inf(None, value) is expected


def test_a_datum_has_tfdbgs_fields():
    seen = []
    list(matches(run_of({"a/b": np.float32([1, 2])}), lambda datum, _: seen.append(datum)))
    (datum,) = seen
    assert (datum.watch_key, datum.dump_size_bytes) == ("a/b:0:DebugIdentity", 8)
    assert datum.get_tensor().tolist() == [1, 2]


def test_a_filter_cannot_change_a_value():
    with pytest.raises(graphdbg.GraphdbgError, match=r"raised on a:0.*read-only"):
        list(matches(run_of({"a": [1.0]}), lambda _, value: value.fill(0)))


def test_what_is_no_filter_is_refused():
    with pytest.raises(TypeError, match="must be a function"):
        Filters().add("mine", 3)


@pytest.mark.parametrize(
    ("value", "expected"), [(65519.0, False), (-65520.0, True), (np.inf, False), (10**6, False)]
)
def test_overflows_float16_is_true_exactly_where_a_cast_would_overflow(value, expected):
    assert graphdbg.overflows_float16(None, np.array([1, value])) is expected
