import pytest

from graphdbg.backends.jax.intercept import call


@pytest.fixture
def late(monkeypatch):
    """Every call but a function's first is checked after the next, as in a long job."""
    monkeypatch.setattr(call, "PATIENCE_SECONDS", 1e-12)
