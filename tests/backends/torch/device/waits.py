"""A healthy step waits once, and what is read late is blamed. `test_devices.py` runs these."""

import contextlib
import gc
import math
import weakref

import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.backends.shared.stand_in import observer_of
from graphdbg.session.base import BaseObserver
from graphdbg.store.history_file import read_history
from tests.backends.torch.device import counting, loops
from tests.backends.torch.support import assert_blames_the_mark, fault_of

FORMS = ["no target", "step function", "steps"]
can_count = pytest.mark.skipif(
    torch.get_default_device().type not in ("toy", "cuda"), reason="this device does not tell"
)


def run(form, step, batches, before_each=lambda: None):
    step = graphdbg.guard(step) if form == "step function" else step
    with graphdbg.guard() if form == "no target" else contextlib.nullcontext():
        for batch in graphdbg.steps(batches, guard=True) if form == "steps" else batches:
            before_each()
            step(batch)


def costs(form, step):
    return counting.costs(lambda count: run(form, step, [torch.randn(3, 4)] * 4, count), steps=4)


@can_count
@pytest.mark.parametrize("make", loops.LOOPS)
def test_a_healthy_step_waits_once_and_adds_few_launches(make, capsys):
    def added(forms, layers):
        bare = costs("bare", make(layers))
        found = (costs(each, make(layers)) for each in forms)
        return [(waits - bare[0], launches - bare[1]) for waits, launches in found]

    found = added(FORMS, layers=1)
    assert all(waits == 1 and launches <= 30 for waits, launches in found), found
    assert added(FORMS[:1], layers=2) == found[:1] and not capsys.readouterr().err


@can_count
def test_a_guarded_model_waits_once_and_tells_of_a_bad_gradient(capsys):
    model = graphdbg.guard(loops.network(1))
    bare, guarded = (costs("", loops.training(x)) for x in (loops.network(1), model))
    assert guarded[0] - bare[0] == 1
    loops.training(model, lambda: model[0].bias.grad.fill_(torch.nan) is None)(torch.randn(3, 4))
    with pytest.raises(graphdbg.NumericsError):
        model(torch.randn(3, 4))
    assert "The gradient of 0.bias is not finite" in capsys.readouterr().err


def spoilt_by_the_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(is_bad):
        optimizer.param_groups[0]["lr"] = 1e38 if is_bad else 1e-3
        (model(torch.ones(2)).sum() * 100).backward()
        optimizer.step()  # origin

    return step


def spoilt_by_hand(model):
    def step(is_bad):
        model(torch.ones(2)).sum().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= weight.grad / (0 if is_bad else 100)  # origin
                weight.grad = None

    return step


def spoilt_average(model):
    optimizer, average = torch.optim.SGD(model.parameters(), 1e-3), torch.zeros(2)

    def step(is_bad):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            average.add_(model.bias / (0 if is_bad else 100))  # origin

    return step


@pytest.mark.parametrize("make", [spoilt_by_the_optimizer, spoilt_by_hand, spoilt_average])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("then", ["trains on", "ends"])
def test_what_is_spoilt_after_the_wait_is_blamed(make, form, then, monkeypatch):
    late = []
    monkeypatch.setattr(BaseObserver, "report_late", lambda _, error: late.append(error))
    try:
        run(form, make(nn.Linear(2, 2)), [False, False, True, False][: 3 if then == "ends" else 4])
    except graphdbg.NumericsError as error:
        late.append(error)
    else:  # the stand-in has been freed
        assert (form, then) == ("step function", "ends")
    (error,) = late
    assert_blames_the_mark(error)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("save", [lambda x: x.state_dict(), lambda x: torch.save(x, "saved")])
def test_spoilt_weights_are_not_saved(form, save):
    model, saved = nn.Linear(2, 2), []
    step = spoilt_by_the_optimizer(model)
    turns = iter([False] * 3 + [True])
    with pytest.raises(graphdbg.NumericsError) as raised:
        run(
            form,
            step,
            [False, False, True, False],
            lambda: next(turns) and saved.append(save(model)),
        )
    assert_blames_the_mark(raised.value)
    assert not saved


def test_a_result_that_is_read_late_keeps_its_run_and_its_history(tmp_path):
    def share(output):
        return output.isfinite().float().mean() / next(divisors)  # origin

    divisors = iter([1, 2, 0, 1])
    step = graphdbg.guard(loops.training(nn.Linear(4, 4), after=share), dump_root=tmp_path)
    with pytest.raises(graphdbg.NumericsError) as raised:
        for _ in range(4):
            step(torch.ones(4))
    assert_blames_the_mark(raised.value)
    observer_of(step).close()
    points = read_history(tmp_path, None).tags["result.2"][""].points
    assert raised.value.details["run"] == 3
    assert [each.value for each in points] == [1, 0.5, math.inf]


def test_a_decision_after_an_evaluation_is_blamed():
    @torch.no_grad()
    def program():
        model = nn.Linear(2, 2)
        for sign in (1, 1, 1, -1, 1):
            scores = (model(torch.ones(2)).abs() * sign).log()  # origin
            scores.argmax().item()

    assert_blames_the_mark(fault_of(program))


def test_the_second_optimizers_gradient_is_stopped_before_its_update():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizers = [torch.optim.SGD(each.parameters()) for each in (first, second)]

    def program():
        for scale in (1, 1, 0):
            roots = (second(torch.ones(2)).square() * scale).sqrt()  # origin
            (first(torch.ones(2)) + roots).sum().backward()
            for each in optimizers:
                each.step()

    assert_blames_the_mark(fault_of(program))
    assert second.weight.isfinite().all()


def test_a_decision_whose_input_is_overwritten_unheard_is_still_found():
    class Deciding(nn.Linear):
        def forward(self, x):
            logs = x.log()  # origin
            is_large = logs > 0
            logs.fill_(0)
            return is_large.float()

    assert_blames_the_mark(fault_of(torch.no_grad()(lambda: Deciding(1, 1)(-torch.ones(2)))))


def test_an_unread_update_keeps_no_model_alive():
    with graphdbg.guard():
        model = nn.Linear(2, 2)
        spoilt_by_the_optimizer(model)(is_bad=False)
        weight = weakref.ref(model.weight)
        del model
        gc.collect()
        assert weight() is None
