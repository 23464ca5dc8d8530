import threading

import pytest

from graphdbg.system.notices import ticking
from tests.support import Terminal, script


def test_progress_shows_and_leaves_no_trace_in_what_the_program_prints(tmp_path):
    source = """
        import time, graphdbg, graphdbg.mini as tf
        y = tf.constant(1.0)
        session = graphdbg.wrap(tf.Session(), commands=["run -f has_inf_or_nan"])
        for step in range(3):
            time.sleep(0.25)
            session.run(y)
            print("at", step)
    """
    with Terminal(script(tmp_path, source), preload="graphdbg") as terminal:
        assert terminal.exit_status() == 0
        assert b"run #2, until has_inf_or_nan" in terminal.raw
        assert "at 0\nat 1\nat 2\ngraphdbg: No tensor passed" in terminal.text


def test_long_work_shows_that_it_goes_on(tmp_path):
    source = """
        from graphdbg.system.notices import ticking
        with ticking("Working") as say:
            say("Half way")
            input()
    """
    with Terminal(script(tmp_path, source), preload="graphdbg") as terminal:
        terminal.wait_until(lambda: "graphdbg: Half way (" in terminal.text)


def test_work_goes_on_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(ZeroDivisionError), ticking("Working"):  # the work's own error
        raise ZeroDivisionError
