import numpy as np
import pytest

import graphdbg
from tests.support import next_line, run_python


def test_a_job_on_torch_that_is_killed_in_the_replay_has_told_of_the_fault(tmp_path):
    source = """
        import os, graphdbg, torch

        class Model(torch.nn.Linear):
            calls = 0

            def forward(self, x):
                Model.calls += 1
                if Model.calls == 2:
                    os._exit(9)
                return super().forward(x.log())

        graphdbg.guard(Model(2, 2))(-torch.ones(2))
    """
    done = run_python(tmp_path, source, preload="torch")
    assert done.returncode == 9 and "Not finite in run #1 (seen at program.py:13)" in done.stderr


def test_it_names_the_tensor_and_the_line(mini, capsys):
    x = mini.placeholder(mini.float32, [], name="x")
    session, y = graphdbg.guard(mini.Session()), mini.log(x, name="log")
    with pytest.raises(graphdbg.NumericsError):
        line = next_line()
        session.run(y, {x: 0.0})
    assert f"run #1 (seen at test_announcements.py:{line}): log:0." in capsys.readouterr().err


def test_a_mask_is_replayed_without_a_word(mini, capsys):
    masked = mini.constant([1.0, 2.0]) + mini.constant([0.0, -np.inf])
    assert graphdbg.guard(mini.Session()).run(masked)[1] == -np.inf
    assert capsys.readouterr().err == ""
