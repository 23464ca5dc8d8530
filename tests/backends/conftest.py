import gc

import pytest

from tests.backends.ways import way_named


@pytest.fixture
def way(request):
    return way_named(request.param)


@pytest.fixture(autouse=True)
def heap_of_this_test(request):
    """A contract test collects and searches the heap, so what earlier tests left is set aside."""
    if "contract" in request.module.__name__:
        gc.collect()
        gc.freeze()
