import os
import threading
from pathlib import Path

import pytest

import graphdbg
from graphdbg.cli.attach import job_of
from graphdbg.session.process import handover
from tests.attaching import asking, on_linux
from tests.support import started

pytestmark = on_linux


@pytest.fixture
def job(mini, monkeypatch):
    """job() trains, and job(False) only evaluates."""
    monkeypatch.setattr(handover, "_SEARCH_SECONDS", 3600)
    weight = mini.Variable([1.0, 2.0], name="w")
    loss = mini.reduce_mean(mini.square(weight), name="loss")
    train = mini.train.GradientDescentOptimizer(0.1).minimize(loss)
    session = graphdbg.guard(started(mini))
    return lambda trains=True: session.run([loss, train] if trains else weight)


def numbers(request):
    return [each.number for each in graphdbg.open_dump(request.dump_root).runs]


def test_a_call_that_trains_is_preferred(job):
    job(), job(False)
    with asking() as request:
        job(False), job(False)
        assert request.problem is None
        job(), job()
    assert request.problem == "" and numbers(request) == [3, 5]


def test_if_none_trains_in_time_another_call_will_do(job, monkeypatch):
    monkeypatch.setattr(handover, "_SEARCH_SECONDS", 0)
    job()
    with asking() as request:
        job(False), job(False)
    assert request.problem == "" and numbers(request) == [2]


def test_each_of_two_gets_its_own_step(job):
    with asking() as first, asking(times=3) as second:
        job(), job(), job(), job()
    assert (numbers(first), numbers(second)) == ([1], [3])


def test_a_request_that_nobody_waits_for_is_dropped(job):
    with asking() as request:
        pass
    job()
    assert not request.dump_root.exists()


def test_another_user_finds_no_job_and_could_not_open_its_mailbox(job, monkeypatch):
    assert job_of(os.getpid()).mailbox.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert job_of(os.getpid()) is None


def test_a_step_that_cannot_be_written_is_told_to_attach_alone(job, capsys):
    with asking() as request:
        request.dump_root.touch()
        job()
    assert "A file is in the way" in request.problem and not capsys.readouterr().err


def test_anything_but_a_request_is_passed_over(job):
    with job_of(os.getpid()).mailbox.open("ab") as file:
        file.write(b'open("ran", "w")\n\xff\n7\n["a", [], 1]\n["\\u0000", 1, 1]\n["a", 1e999, 1]\n')
    with asking() as request:
        job()
    assert numbers(request) == [1] and not Path("ran").exists()


def test_until_it_is_asked_a_job_does_not_look_in_its_mailbox(job, monkeypatch):
    threads = set(threading.enumerate())
    job()  # which drops what earlier tests have asked
    monkeypatch.delattr(handover.Handover, "due_for")
    assert job()[0] < 2.5 and set(threading.enumerate()) <= threads


def test_a_policy_on_torch_that_is_only_glanced_at_is_handed_over():
    import torch

    policy = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    with graphdbg.guard(), torch.no_grad():
        for _ in range(5):
            policy(torch.ones(2))
        with asking() as request:
            for _ in range(4):
                policy(torch.ones(2))
            assert request.problem == ""
    assert numbers(request) == [6]
