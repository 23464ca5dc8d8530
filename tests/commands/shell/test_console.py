import pytest

import graphdbg
from graphdbg.commands.registry import COMMANDS
from tests.support import ask, console_on, run_of


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_every_command_has_help_that_names_its_flags(run, command):
    text = ask(run, f"help {command.name}")
    assert command.name in ask(run, "h") and ask(run, f"{command.name} --help") == text
    assert all(spelling in text for flag in command.flags for spelling in flag.spellings)


def test_a_mistyped_command_gets_a_suggestion(run):
    assert "Did you mean node_info" in ask(run, "nodeinfo x")


def test_run_needs_a_program(run):
    assert "no program to run" in ask(run, "run")


def test_save_keeps_the_run(run, tmp_path):
    assert "graphdbg open" in ask(run, f'save "{tmp_path}/my dump"')
    assert graphdbg.open_dump(tmp_path / "my dump").latest.tensor("x").tolist() == [[3, 1], [1, 3]]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("print_t", ["print_tensor"]),
        ("pt loss/L", ["loss/Log:0"]),
        ("pt -n 1 matmul", ["net/MatMul:0"]),
        ("ni -t net/M", ["net/MatMul"]),
        ("pf ", ["x:0"]),
        ("lt -f has_i", ["has_inf_or_nan"]),
        ("lt -s op", ["op_type"]),
        ("lt --rev", ["--reverse"]),
        ("eval 1 + `loss/L", ["loss/Log:0`"]),
        ("pt x ", []),
        ("nonsense ", []),
    ],
)
def test_completion(run, typed, expected):
    assert console_on(run).complete(typed)[1] == expected


def test_the_title_calls_the_loss_what_the_report_does():
    run = run_of({"mean": 1.0, "count": 2}, fetches=("mean:0", "count:0"), loss="mean:0")
    run.graph.nodes["mean"] = run.graph.nodes["mean"]._replace(op_type="mean")
    assert console_on(run).title == "dump: run #1: loss, count:0"
