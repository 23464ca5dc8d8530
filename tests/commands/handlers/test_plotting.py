import math

import numpy as np
import pytest

import graphdbg
from graphdbg.model.history import History, point_of
from tests.support import ask, rows, run_of, started


def history_of(**series):
    history = History()
    for name, values in series.items():
        for step, value in enumerate(values):
            history.series(*name.split("__")).add(point_of(step, np.asarray(value)))
    return history


def drawn(typed, width=60, **series):
    text = ask(None, typed, history=history_of(**series), width=width)
    assert max(map(len, text.splitlines())) <= width or "Error" in text, text
    return text.splitlines()


@pytest.mark.parametrize(
    ("tags", "found"),
    [
        (["Loss/loss", "Loss/rate"], ["Loss/loss"]),
        (["Loss/train", "Loss/val", "Gloss"], ["Loss/train", "Loss/val"]),
        (["epoch_loss", "rate"], ["epoch_loss"]),
        (["Loss/loss", "loss_scale"], ["loss_scale"]),
    ],
)
def test_a_part_of_a_tag_will_do_when_nothing_else_fits(tags, found):
    legend = [row for row in drawn("plot loss", **{tag: [1, 2] for tag in tags}) if " = " in row]
    assert [row.split()[-5] for row in legend] == found


def test_a_plot_has_axes_a_line_and_a_legend():
    assert drawn("plot loss --height 4", 36, loss=[3.0, 2, 1, 0]) == [
        "      3┤⠉⠒⠒⠤⠤⣀⡀",
        "       │      ⠈⠉⠑⠒⠤⠤⣀⡀",
        "       │             ⠈⠉⠒⠒⠤⢄⣀⡀",
        "      0┤                    ⠈⠉⠑⠒⠤⠤⣀",
        "       └┬─────────────────────────┬",
        "        0                         3",
        "    ── loss = 0 at 3",
    ]


def test_sources_share_a_plot_and_faults_are_marked():
    lines = drawn("plot loss", 80, loss__train=[1, math.nan, 3], loss__val=[2, 2, 5])
    assert rows("\n".join(lines[-2:])) == [
        "1 ── loss (train) = 3 at 2; not finite first at 1",
        "2 ── loss (val) = 5 at 2",
    ]
    assert lines[0].startswith("nan/inf│") and lines[0].index("x") in range(40, 47)


def test_log_scale_and_smoothing():
    assert [line[:8] for line in drawn("plot a -l --height 7", a=[1e-2, 1e2])][:7:3] == [
        "    100┤", "      1┤", "   0.01┤",
    ]  # fmt: skip
    assert float(drawn("plot a -s 0.9", a=[0, 0, 0, 10, 0])[0][:7]) == pytest.approx(2.9, abs=0.02)


@pytest.mark.parametrize("values", [[1.0], [math.nan], [0, 0], [-1.7e308, 1.7e308], [1e-320, 0]])
@pytest.mark.parametrize("flags", ["", "-l -s 0.5"])
def test_awkward_values(values, flags):
    assert "a = " in drawn(f"plot a {flags}", 100, a=values)[-1]


def test_a_distribution_over_runs_follows_the_values():
    lines = drawn("hist w --height 4", 60, w=[np.linspace(k, k + 1, 50) for k in range(4)])
    columns = [line.index("█") for line in lines[1:5]]
    assert columns == sorted(columns, reverse=True) and len(set(columns)) == 4


def test_a_histogram_of_one_run():
    lines = rows(ask(run_of({"a": [0, 0, 0, 0, 1, 1, np.inf]}), "hist a -b 2 --height 2", width=14))
    assert lines[1:4] == ["1 +inf of 7; first at [6]", "4┤██", "0┤████"]


def test_a_heat_map_never_hides_a_bad_element_in_a_block():
    array = np.zeros((2, 100, 300))
    array[1, 99, 299], array[1, 0, 0] = np.nan, np.inf
    run = run_of({"a": array})
    lines = ask(run, "heat a[1]").splitlines()
    assert lines[2].split()[1][0] == "I" and lines[-2].endswith("N")
    assert "Try a:0[0, :, :]" in ask(run, "heat a")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("plot los", "loss ="),
        ("plot lost", "Did you mean loss"),
        ("hist loss", "is a scalar"),
        ("plot loss -s 1", "below 1"),
    ],
)
def test_patterns_and_mistakes(typed, message):
    assert message in drawn(typed, loss=[1, 2])[-1]


def shrinking(engine, around):
    w = engine.Variable([3.5, 9.0], name="w")
    loss = engine.reduce_sum(engine.log(engine.multiply(w, 2.0, name="twice")), name="loss")
    with engine.control_dependencies([loss]):
        step = engine.assign_add(w, [-1.0, 0.0]).op
    with around(started(engine)) as session:
        for _ in range(5):
            session.run([loss, step])


def test_watching_goes_through_skipped_runs_and_is_saved_with_the_dump(engine, tmp_path, capsys):
    commands = ["watch twice$", "run -t 5", "why"]
    shrinking(
        engine, lambda s: graphdbg.wrap(s, dump_root=tmp_path, commands=commands, watch=["w$"])
    )
    assert "min from 7 in run #1 to -1 in run #5" in capsys.readouterr().out
    dump = graphdbg.open_dump(tmp_path)
    assert rows(ask(dump.latest, "tags", dump=dump))[2:] == [
        "scalar 5 5 nan loss:0",
        "histogram 5 5 8.5 twice:0",
        "histogram 5 5 4.25 w:0",
    ]


def test_guards_report_has_the_trend(engine):
    with pytest.raises(graphdbg.NumericsError, match=r"Trend .* min from 7 in run #1"):
        shrinking(engine, lambda session: graphdbg.guard(session, watch="twice"))


def test_a_tensor_that_was_not_watched_is_read_from_the_dumps_runs(mini, tmp_path):
    shrinking(mini, lambda session: graphdbg.record(session, tmp_path, every=2))
    dump = graphdbg.open_dump(tmp_path)
    assert "min of twice = -1 at 5" in ask(dump.latest, "plot twice --statistic min", dump=dump)


def test_watching_inside_a_loop(tf, capsys):
    y = tf.while_loop(lambda v: v < 9, lambda v: [tf.add(v, 4, name="sum")], [0])
    session = graphdbg.wrap(
        tf.Session(), commands=["run -t 3", "tags while/sum"], watch=["while/sum"]
    )
    for _ in range(3):
        session.run(y)
    assert rows(capsys.readouterr().out)[-1] == "scalar 3 3 12 while/sum:0"


def test_the_plot_of_a_guards_dump_ends_in_its_nan(tmp_path):
    import torch

    w = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([w], 0.01)
    with pytest.raises(graphdbg.NumericsError), graphdbg.guard(dump_root=tmp_path):
        for factor in (1, 2, 3, -1):
            (w * factor).log().sum().backward()
            optimizer.step()
    dump = graphdbg.open_dump(tmp_path)
    assert "loss = nan at 4" in ask(dump.latest, "plot loss", dump=dump)
