import json
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.analysis.health.tree import Health
from graphdbg.backends.rules import budget
from graphdbg.backends.torch.replay import runner
from graphdbg.cli.main import main
from graphdbg.model.notes import ONE_MICRO_BATCH
from graphdbg.store.history_file import read_history


class Job:
    """Samples 5 and 11 of the thirtieth batch are far too large."""

    def __init__(self, criterion=nn.functional.cross_entropy, parts=1, clips=False, scale=None):
        torch.manual_seed(0)
        self.model = nn.Sequential()
        self.model.add_module("body", nn.Sequential(nn.Linear(8, 16), nn.ReLU()))
        self.model.add_module("head", nn.Linear(16, 4))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-2)
        self.scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
        self.criterion, self.parts, self.clips = criterion, parts, clips

    def step(self, x, y):
        self.optimizer.zero_grad()
        for part, labels in zip(x.chunk(self.parts), y.chunk(self.parts), strict=True):
            loss = self.criterion(self.model(part), labels)
            if not torch.is_grad_enabled():
                return loss
            self.scaler.scale(loss).backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    def train(self, step=None, spoilt=(5, 11), steps=40):
        for number in range(1, steps + 1):
            x, y = torch.randn(16, 8), torch.randint(4, (16,))
            if number == 30:
                x[list(spoilt)] *= 300
                with torch.no_grad():
                    y[list(spoilt)] = self.model(x).argmin(1)[list(spoilt)]
            self.before = self.model.head.weight.detach().clone()
            (step or self.step)(x, y)


def squared(scores, labels):
    return nn.functional.mse_loss(scores, nn.functional.one_hot(labels, 4).float())


def samples(details):
    return sorted(each["sample"] for each in details["spike"]["samples"])


@pytest.mark.parametrize(
    "options", [{}, {"criterion": squared}, {"clips": True}, {"scale": 1024.0}]
)
def test_guard_raises_before_the_update(options):
    job = Job(**options)
    with pytest.raises(graphdbg.NumericsError) as raised:
        job.train(graphdbg.guard(job.step, spikes=True))
    details = raised.value.details
    assert details["run"] == 30 and samples(details) == [5, 11]
    assert torch.equal(job.model.head.weight, job.before)
    layers, norm = details["spike"]["layers"], details["spike"]["leaps"][1]
    assert {each["name"] for each in layers} == {"head", "body.0"}
    assert math.hypot(*(each["value"] for each in layers)) == pytest.approx(norm["value"], 1e-4)
    assert all(each["value"] > 10 * each["high"] for each in layers)


def test_the_micro_batch_with_the_spike_is_the_one_shown():
    job = Job(parts=4)
    with pytest.raises(graphdbg.NumericsError) as raised:
        job.train(graphdbg.guard(job.step, spikes=True), spoilt=[5])
    assert raised.value.details["micro_batch"] == [2, 4] and samples(raised.value.details) == [5]


@pytest.mark.parametrize("is_fed", [True, False])
def test_the_tokens_of_a_sequence_count_as_one_sample(is_fed):
    torch.manual_seed(0)
    model = nn.Embedding.from_pretrained(torch.eye(30) * 5, freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(tokens, is_spoilt):
        tokens = torch.randint(30, (8, 6)) if tokens is None else tokens
        labels = tokens.clone()
        labels[3] = (labels[3] + is_spoilt) % 30
        labels[:, 0] = -100
        nn.functional.cross_entropy(model(tokens).view(48, 30), labels.view(48)).backward()
        optimizer.step()
        optimizer.zero_grad()

    guarded = graphdbg.guard(step, spikes=True)
    with pytest.raises(graphdbg.NumericsError, match="sample 3 of the 8 in"):
        for number in range(20):
            guarded(torch.randint(30, (8, 6)) if is_fed else None, number == 15)


def test_guard_lets_a_spike_pass_unless_asked():
    job = Job()
    job.train(graphdbg.guard(job.step))
    job.train(graphdbg.guard(job.step, spikes=True, ignore=["loss", "gradient_norm"]))


def test_a_warning_guard_finds_steps_itself_and_changes_nothing(capsys):
    bare = Job()
    bare.train()
    job = Job()
    with graphdbg.guard(spikes=True, on_fault="warn"):
        job.train()
    assert capsys.readouterr().err.count("loss leapt to") == 1
    assert torch.equal(job.model.head.weight, bare.model.head.weight)


def test_the_layer_whose_gradient_grew_is_named():
    job, runs = Job(), iter(range(1, 99))
    job.model.body[0].bias.register_hook(lambda x: x * (1000 if next(runs) >= 20 else 1))
    with pytest.raises(
        graphdbg.NumericsError, match=r"grew in 1 of 2 layers\n +body.0: "
    ) as raised:
        job.train(graphdbg.guard(job.step, spikes=True))
    assert raised.value.report.startswith("gradient_norm leapt") and not samples(
        raised.value.details
    )


@pytest.mark.parametrize(
    "goal", ["spike", '"`loss` > 5"', '"`result` > 5"', '"`gradient_norm` > 9"']
)
def test_why_explains_the_stop_live_and_on_its_dump(goal, tmp_path, capsys):
    job = Job()
    commands = ["run -t 25", f"run -f {goal}", "why", "eval `loss` > 5"]
    job.train(graphdbg.wrap(job.step, dump_root=tmp_path, commands=commands))
    _, _, stop, why, answer = capsys.readouterr().out.split("graphdbg> ")
    assert "filter hit: run #30" in stop and "True" in answer
    assert "2 of the 16 in x carry" in why and "new weights" not in why
    assert main(["why", str(tmp_path), "--json"]) == 0
    assert samples(json.loads(capsys.readouterr().out)) == [5, 11]


def test_evaluations_are_passed_by(capsys):
    job = Job()
    watched = graphdbg.wrap(job.step, commands=["run -f spike"])

    def step_and_evaluate(x, y):
        watched(x, y)
        with torch.no_grad():
            watched(x * 10 ** torch.randint(-8, 2, ()).clamp(min=0) ** 3, y)

    job.train(step_and_evaluate)
    assert "filter hit: run #59" in capsys.readouterr().out


@pytest.mark.parametrize("scale", [None, 2.0**127])
def test_skipped_steps_have_the_history_that_captured_ones_have(scale, tmp_path):
    def history(every):
        job = Job(lambda *given: 100 * squared(*given), scale=scale)
        with graphdbg.record(dump_root=tmp_path / str(every), every=every):
            job.train(steps=12)
        tags = read_history(tmp_path / str(every), None).tags
        return [[x.value for x in tags[tag][""].points] for tag in ("loss", "gradient_norm")]

    (losses, norms), captured = history(100), history(1)
    assert len(losses) == len(norms) == 12
    assert losses == captured[0] and norms == pytest.approx(captured[1])
    assert math.isfinite(norms[-1]) and math.isinf(norms[0]) == bool(scale)


@pytest.fixture
def tight_budget(monkeypatch):
    """As a model of real size meets it."""
    monkeypatch.setattr(runner, "LARGE_WEIGHTS_BYTES", 0)
    monkeypatch.setattr(budget, "RECENT_BYTES", 10_000)
    monkeypatch.setattr(budget, "BYTES_AT_A_FAULT", 20_000)


def train_a_wide_head():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 1000))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    base = torch.randn(8, 64)
    with torch.no_grad():
        model(base)
    for number in range(15):
        x = base + torch.randn_like(base)
        x[2] *= 300 if number == 14 else 1
        before = model[2].weight.detach().clone()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), torch.arange(8)).backward()
        optimizer.step()
    return before, model[2].weight


def test_the_loss_of_a_large_step_is_split_whatever_the_budget(tight_budget):
    spike = pytest.raises(graphdbg.NumericsError, match="sample 2 of the 8 in input carries")
    with spike, graphdbg.guard(spikes=True):
        train_a_wide_head()


def test_a_stop_in_a_large_step_has_its_weights_gradients_and_updates(tight_budget, tmp_path):
    with graphdbg.wrap(dump_root=tmp_path, commands=["run -f spike"]):
        before, weight = train_a_wide_head()
    run = graphdbg.open_dump(tmp_path).latest
    assert torch.equal(torch.tensor(run.tensor("2.weight.grad")), weight.grad)
    health = Health(run).modules
    update = (weight.detach() - before).norm().item()
    assert health["2"].weights[0].update == pytest.approx(update, 1e-4) and not health[""].flags
    assert run.tensor("0/addmm").shape == (8, 128)


@pytest.mark.parametrize("parts", [1, 4])
def test_the_gradient_of_one_micro_batch_is_said_to_be_that(parts, capsys):
    job = Job(parts=parts)
    commands = ["run -f spike", "health", "pt head.weight.grad", "pt gradient_norm"]
    job.train(graphdbg.wrap(job.step, commands=commands))
    _, stop, *answers, norm = capsys.readouterr().out.split("graphdbg> ")
    assert [ONE_MICRO_BATCH[:40] in each for each in (stop, *answers)] == [parts > 1] * 3
    leapt = float(stop.partition("gradient_norm leapt to ")[2].split()[0])
    assert float(norm.split()[-1]) == pytest.approx(leapt, 1e-3)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    ("samples", "scale", "is_a_spike"), [(1, 4, False), (1, 300, True), (64, 4, True)]
)
def test_a_short_last_batch_may_be_noisier(tmp_path, is_wrapped, samples, scale, is_a_spike):
    job = Job(squared)
    job.optimizer.param_groups[0]["lr"] = 1e-5
    targets = [job.step] * is_wrapped
    guarded = graphdbg.guard(*targets, dump_root=tmp_path, spikes=True)
    with nullcontext() if is_wrapped else guarded:
        step = guarded if is_wrapped else job.step
        for _ in range(30):
            step(torch.randn(64, 8), torch.randint(4, (64,)))
        with pytest.raises(graphdbg.NumericsError) if is_a_spike else nullcontext():
            step(torch.full((samples, 8), float(scale)), torch.zeros(samples, dtype=int))
