import pytest

from tests.backends.ways import way_named


@pytest.fixture
def way(request):
    return way_named(request.param)
