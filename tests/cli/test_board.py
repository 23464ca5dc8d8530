import numpy as np
import pytest

import graphdbg
from graphdbg.cli.main import main
from graphdbg.commands.registry import console_for
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.run_source import EventFiles
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.formats.events.reader import LogFolder
from tests.support import ROOT, python, rows, script


def board_on(folder):
    return console_for(Context(Stop(Reason.DUMP), EventFiles(LogFolder(folder))))


@pytest.mark.parametrize("flags", [[], ["--mini"]], ids=["tensorflow", "mini"])
def test_the_example_on_the_tensorboard_prompt(flags, tmp_path, capsys):
    done = python(
        ROOT / "examples/regression_summaries.py",
        tmp_path,
        *flags,
        preload="graphdbg" if flags else "tensorflow",
    )
    assert done.returncode == 0, done.stderr
    tags = board_on(tmp_path).context.open_history().tags
    kinds = ("biases", "outputs", "weights")
    histograms = {f"{layer}/{kind}" for layer in ("hidden", "output") for kind in kinds}
    assert set(tags) == {"loss/mse", "loss/rmse", *histograms}
    assert {source: each.count for source, each in tags["loss/mse"].items()} == {
        "train": 501,
        "val": 26,
    }
    last = tags["loss/mse"]["val"].points[-1].value
    assert last < 0.01 and tags["loss/rmse"]["val"].points[-1].value == pytest.approx(last**0.5)
    commands = ["-c", "plot loss/mse", "-c", "hist hidden/weights", "-c", "graph"]
    assert main(["board", str(tmp_path), *commands]) == 0
    shown = capsys.readouterr().out
    assert f"loss/mse (val) = {last:.6g}" in shown and "loss/mse (train)" in shown
    assert "hidden/weights (val)" in shown and "inputs/ 2 nodes" in rows(shown)


def test_the_folder_as_tensorboard_spells_it(tmp_path, capsys):
    assert main(["board", f"--logdir={tmp_path}", "-c", "tags"]) == 0
    assert f"{tmp_path} holds no event file yet." in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["board"])
    assert "LOGDIR --logdir is required" in capsys.readouterr().err


def test_tensorboard_files_that_come_later_are_followed(mini, tmp_path, capsys):
    assert main(["board", str(tmp_path), "-c", "tags"]) == 0
    assert f"{tmp_path} holds no event file yet." in capsys.readouterr().err
    console = board_on(tmp_path)
    loss = mini.summary.scalar("loss", mini.constant(1.5, name="c"))
    with mini.summary.FileWriter(tmp_path / "val", loss.graph) as writer:
        writer.add_summary(mini.Session().run(loss), 9)
        assert "scalar 1 9 1.5 val loss" in rows(console.execute("tags").text())
    assert console.context.run_or_graph.node("loss").inputs == ("c:0",)
    assert not console.refresh()


@pytest.mark.parametrize("typed", ["plot loss", "hist weights"])
def test_a_drawing_outlasts_a_tensorboard_restart(tmp_path, typed):
    from torch.utils.tensorboard import SummaryWriter

    def log(writer, step):
        writer.add_scalar("loss", 1.5, step)
        writer.add_histogram("weights", np.arange(5.0), step)
        writer.flush()

    with SummaryWriter(tmp_path) as writer:
        log(writer, 9)
    console = board_on(tmp_path)
    page = console.execute(typed)
    with SummaryWriter(tmp_path, purge_step=0) as writer:
        writer.flush()
        assert console.refresh() and "restart has dropped" in page.redo(80, False).text()
        assert "Did you mean" not in console.execute(typed).text()
        log(writer, 4)
    assert console.refresh() and "at 4" in page.redo(80, False).text()


def test_a_corrupt_tensorboard_file_is_named(tmp_path, capsys):
    (tmp_path / "events.out.tfevents.1").write_text("not an event file at all")
    assert main(["board", str(tmp_path), "-c", "tags"]) == 0
    assert "events.out.tfevents.1 has a corrupt record" in capsys.readouterr().err
    assert main(["board", str(tmp_path / "absent")]) == 2
    assert "does not exist" in capsys.readouterr().err


@pytest.mark.twice
def test_each_entry_point_names_the_tensorboard_extra(mini, tmp_path):
    graphdbg.record(mini.Session(), tmp_path / "dump").run(mini.summary.scalar("loss", 1.0))
    source = """
        import sys
        import graphdbg.mini as tf
        from graphdbg.cli.main import main

        assert "tensorboard" not in sys.modules
        sys.modules["tensorboard"] = None
        assert main(["board", "."]) == main(["export", "dump", "logs"]) == 2
        assert main(["open", "dump", "-c", "pt loss"]) == 0
        summary = tf.summary.scalar("a", 1.0)
        for use in (lambda: tf.Summary, lambda: tf.summary.FileWriter("logs"),
                    lambda: tf.Session().run(summary)):
            try:
                use()
            except Exception as error:
                print(error)
    """
    done = python(script(tmp_path, source), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count('pip install ".[tensorboard]"') == 6
    assert r"\x04loss" in done.stdout and not (tmp_path / "logs").exists()
