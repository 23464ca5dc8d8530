import pytest

import graphdbg


@pytest.fixture
def recorded(tmp_path):
    """Runs a session once, and gives the run as it is read back from the dump."""

    def run(session, feeds):
        graphdbg.record(session, tmp_path / "dump").run(None, feeds)
        return graphdbg.open_dump(tmp_path / "dump").latest

    return run
