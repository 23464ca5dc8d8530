"""`--pdb`, and `pdb` at the prompt."""

import bdb
import math
import os
import pdb
import signal
import sys
from contextlib import ExitStack, contextmanager

import pytest
from _pytest.debugging import pytestPDB

import graphdbg
from graphdbg.system import terminal
from tests.backends.ways import ALL, way_named
from tests.support import Terminal, next_line, script, shell

SCRIPT = """
    import graphdbg.mini as tf
    x = tf.placeholder(tf.float32, [2], name="x")
    logs = tf.log(x - 1, name="logs")
    tf.Session().run(logs, {x: [0.75, 2]})
    print("the end")
"""


@pytest.fixture
def typing(monkeypatch, capsys):
    """`with typing(lines) as shown:` pipes the lines in, and afterwards `shown` has the output."""
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setenv("HOME", os.getcwd())  # which has no .pdbrc
    monkeypatch.setattr(pdb.Pdb, "use_rawinput", False)
    monkeypatch.setattr(pdb, "set_trace", pytestPDB._saved[0][0])  # pytest has replaced it

    @contextmanager
    def typing(*lines):
        reading, writing = os.pipe()
        os.write(writing, "".join(f"{each}\n" for each in lines).encode())
        os.close(writing)
        shown = []
        with open(reading) as stream:
            monkeypatch.setattr(sys, "stdin", stream)
            yield shown
        shown += capsys.readouterr()

    return typing


def train(forward, x, **options):
    import torch

    class Net(torch.nn.Linear):
        def forward(self, x):
            features = super().forward(x)
            return forward(features * 0 + x)

    model = Net(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with graphdbg.guard(**options):
        model(torch.tensor([x])).sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("x", "fault", "leaving"), [(0.75, "of a negative", "q"), (1.0, "gradient of sqrt", "c")]
)
def test_it_opens_on_the_forward_line_with_its_variables_on_torch(typing, x, fault, leaving):
    def root(x):
        margin = x - 1
        return margin.sqrt()

    hooks = sys.gettrace(), sys.excepthook, signal.getsignal(signal.SIGINT)
    typed = ["p margin.min().item()", "n", "up", "p features.shape", leaving]
    with typing(*typed) as shown, pytest.raises(graphdbg.NumericsError, match=fault):
        train(root, [x, 2.0], pdb=True)
    assert f"{__file__}({root.__code__.co_firstlineno + 2})root()" in shown[0]
    assert f"(Pdb) {x - 1}\n" in shown[0] and "torch.Size([1, 2])" in shown[0]
    assert "cannot step" in shown[1] and fault in shown[1]
    assert hooks == (sys.gettrace(), sys.excepthook, signal.getsignal(signal.SIGINT))


def test_the_prompt_visits_any_node_on_torch_and_comes_back(typing):
    def root(x):
        return (x - 1).sqrt()

    commands = ["pdb mul", "pdb", "pt sub", "run"]
    with typing("p features.shape", "q", "p x.tolist()", "c") as shown:
        train(root, [0.75, 2.0], commands=commands)
    in_order = ["forward()", "torch.Size([1, 2])", "Back from mul.", "root()", "[[0.75, 2.0]]"]
    rest = shown[0]
    for text in [*in_order, "graphdbg> pt sub"]:
        _, found, rest = rest.partition(text)
        assert found, text


def test_a_bad_feed_on_torch_stops_at_its_first_use(typing):
    with typing("p x.tolist()") as shown, pytest.raises(graphdbg.NumericsError) as raised:
        train(abs, [math.nan, 2.0], pdb=True)
    assert "-> features = " in shown[0] and "(Pdb) [[nan, 2.0]]" in shown[0]
    assert str(raised.value).endswith("\nTo try a fix: run again with prompt=True")


def test_a_line_outside_any_module_on_torch_has_the_ops_inputs(typing):
    import torch

    model = torch.nn.Linear(1, 1)
    with (
        typing("p sub.item()") as shown,
        pytest.raises(graphdbg.NumericsError),
        graphdbg.guard(pdb=True),
    ):
        line = next_line()
        (model(torch.ones(1)) * 0 - 3).log().backward()
        torch.optim.SGD(model.parameters()).step()
    assert f"{__file__}({line})" in shown[0] and "(Pdb) -3.0" in shown[0]
    assert "No Python frame is left for log, so the variables are its inputs" in shown[1]


@pytest.mark.parametrize("name", [each for each in ALL if each != "torch"])
def test_with_no_frame_the_variables_are_the_ops_inputs(typing, name):
    job = way_named(name).inference(lambda ops, x, weights: ops.log(x * weights)).guarded(pdb=True)
    with (
        typing("p list(locals().values())[0].tolist()") as shown,
        pytest.raises(graphdbg.NumericsError),
    ):
        job([-1, 2])
    assert "(Pdb) [-0.25, 1.0]" in shown[0] and "No Python frame is left" in shown[1]


def look():
    frame = sys._getframe(1)
    print("looked at", frame.f_lineno, {name: x.tolist() for name, x in frame.f_locals.items()})


class OutOfInput(bdb.Bdb):
    def user_line(self, frame):
        print("stopped at", frame.f_lineno)


def full_screen():
    OutOfInput().set_trace(sys._getframe(1))


def fail():
    raise RuntimeError("no display")


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (f"{__name__}.look", "looked at 4 {'sub': [-0.25, 1.0]}"),
        (f"{__name__}.fail", "Python's debugger failed (RuntimeError: no display)"),
        (f"{__name__}.full_screen", "stopped at 4"),
        ("0", "PYTHONBREAKPOINT is 0"),
    ],
)
def test_pythonbreakpoint_chooses_the_debugger(typing, monkeypatch, mini, tmp_path, hook, expected):
    monkeypatch.setenv("PYTHONBREAKPOINT", hook)
    path = script(tmp_path, SCRIPT)
    with typing("q") as shown, pytest.raises(graphdbg.NumericsError), graphdbg.guard(pdb=True):
        exec(compile(path.read_text(), path, "exec"), {})
    assert expected in "".join(shown) and "(Pdb)" not in shown[0]


@pytest.mark.parametrize("options", [{"pdb": True}, {"commands": ["pdb", "exit"]}])
@pytest.mark.parametrize("is_piped", [True, False])
def test_with_no_terminal_and_no_input_it_does_not_hang(
    mini, monkeypatch, capsys, is_piped, options
):
    monkeypatch.setattr(terminal, "_INPUT_SECONDS", 0)
    reading, writing = os.pipe()
    with open(reading) as silent, open(writing, "w"), open(os.devnull) as empty:
        monkeypatch.setattr(sys, "stdin", silent if is_piped else empty)
        with pytest.raises((graphdbg.NumericsError, SystemExit)):
            graphdbg.guard(mini.Session(), **options).run(mini.log(-1.0))
    assert "no terminal and no input" in capsys.readouterr().err


def test_a_spike_opens_on_the_loss(typing, mini):
    x = mini.placeholder(mini.float32, [2], name="x")
    loss = mini.reduce_sum(x, name="loss")
    session = graphdbg.guard(mini.Session(), pdb=True, spikes=True)
    with typing("p x.tolist()") as shown, pytest.raises(graphdbg.NumericsError) as raised:
        for value in [1] * 20 + [500]:
            session.run(loss, {x: [1, value]})
    assert "(Pdb) [1.0, 500.0]" in shown[0] and "graphdbg repro" not in str(raised.value)


def test_of_the_ranks_that_share_a_terminal_one_gets_it(monkeypatch):
    waits, lock = [], terminal.fcntl.flock

    def flock(file, how):
        if how == terminal.fcntl.LOCK_EX:  # the first leaves while the second waits
            waits.append(first.close())
        lock(file, how)

    monkeypatch.setattr(terminal.fcntl, "flock", flock)
    outer, inner = os.openpty()
    with open(outer), open(inner) as stream, ExitStack() as first:
        monkeypatch.setattr(sys, "stdin", stream)
        assert first.enter_context(terminal.turn_at_the_terminal())
        with terminal.turn_at_the_terminal() as is_first:
            assert waits and not is_first


def test_leaving_ends_the_job_as_the_guard_would_and_a_dump_has_the_inputs_too(tmp_path):
    path, root = script(tmp_path, SCRIPT), tmp_path / "dump"
    arguments = ["run", "--guard", "--pdb", "--dump-root", root, path]
    done = shell(*arguments, typed="p sub\nc\n", preload="graphdbg")
    assert (done.returncode, "the end" in done.stdout) == (1, False)
    assert "-0.25" in done.stdout and "NumericsError: logs:0 is nan" in done.stderr
    path.unlink()
    done = shell("open", root, "-c", "pdb", "-c", "ri", typed="p sub\nq\n", preload="graphdbg")
    assert all(each in done.stdout for each in ("-> logs = tf.log(", "-0.25", "Run #1"))


def test_the_full_screen_gives_the_terminal_up_and_takes_it_back(tmp_path):
    arguments = ["-m", "graphdbg", "run", "--guard", "--prompt", script(tmp_path, SCRIPT)]
    with Terminal(*arguments, preload="graphdbg") as screen:
        screen.expect("log of a negative")
        screen.press("pdb logs\r")
        screen.prompt = "(Pdb) "
        screen.expect("program.py(4)")
        screen.enter("p sub", "-0.25")
        screen.press("q\r")
        del screen.prompt
        screen.expect("Back from logs.")
        screen.press("exit\r")
        assert screen.exit_status() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"on_fault": "warn"}, "carries on"), ({"prompt": True}, "type `pdb` at the prompt")],
)
def test_what_cannot_act_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        graphdbg.guard(pdb=True, **options)
    with pytest.raises(ValueError, match="acts only on a guard"):
        graphdbg.steps([], pdb=True)
