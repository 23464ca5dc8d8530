"""Loops of unusual shapes: what is kept of them is bounded, and their faults are still found."""

import copy
import gc
import linecache
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import graphdbg
from graphdbg.backends.torch.intercept.call_log import log
from tests.backends.torch.support import assert_blames_the_mark, distance, fault_of


@pytest.fixture
def small_log(monkeypatch):
    monkeypatch.setattr(log, "_FULL_BYTES", 300_000)


def trained():
    model = nn.Linear(64, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    return model


def validating(model, batches):
    correct = 0
    for x in batches:
        scores = model(x)
        correct += (scores.argmax(1) == 0).sum()


def summing_losses(model, batches):
    total = 0
    for x in batches:
        total = total + model(x.exp()).mean()


def simulating(model, batches):
    with torch.no_grad():
        state = model(torch.ones(64)).sum()
        for x in batches:
            state = (state + x.mean()).tanh()


def attacking(model, batches):
    for x in batches:
        torch.autograd.grad(model(x.requires_grad_()).sum(), x)


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("loop", [validating, summing_losses, simulating, attacking])
def test_old_batches_are_let_go(loop, is_marked, small_log):
    given, most_alive = [], [0]

    def batches():
        for _ in range(200):
            x = torch.from_numpy(np.ones((64, 64), np.float32))
            given.append(weakref.ref(x))
            most_alive[0] = max(most_alive[0], sum(each() is not None for each in given))
            yield x

    if is_marked:
        graphdbg.guard(loop)(trained(), batches())
    else:
        with graphdbg.guard():
            loop(trained(), batches())
    assert len(given) == 200 and most_alive[0] < 50


def test_a_nan_from_the_forgotten_part_of_a_step_keeps_its_origin(small_log):
    @torch.no_grad()
    def evaluate(model):
        total = 0
        for number in range(100):
            total = total + (model(torch.ones(64)).abs().sum() - 99 * (number == 3)).log()  # origin
        return total

    with pytest.raises(graphdbg.NumericsError) as raised:
        graphdbg.guard(evaluate)(trained())
    assert_blames_the_mark(raised.value)


@pytest.mark.parametrize("form", ["found", "traced", "steps"])
def test_a_try_that_ran_out_of_memory_is_let_go(form):
    model, kept = trained(), []

    def out_of_memory(gradient):
        raise torch.OutOfMemoryError("out of memory")

    def attempt():
        hidden = torch.from_numpy(np.ones((64, 64), np.float32))
        kept.append(weakref.ref(hidden))
        model(hidden).sum().backward()

    def retry():
        with model.weight.register_hook(out_of_memory), pytest.raises(torch.OutOfMemoryError):
            attempt()
        torch.ones(1)
        gc.collect()
        assert kept[0]() is None

    if form == "steps":
        for _ in graphdbg.steps([0], guard=True):
            retry()
    else:
        with graphdbg.guard(trace=form == "traced"):
            retry()


@pytest.mark.parametrize("bad", [0, 3])
def test_a_loop_that_makes_and_updates_its_own_weight(bad):
    def program():
        weight = torch.ones(2, 2, requires_grad=True)
        for number in range(6):
            distance(weight * 2, number == bad).backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
            weight.grad = None

    error = fault_of(program)
    assert_blames_the_mark(error)
    assert error.details["run"] == bad + 1


@pytest.mark.parametrize("trace", [False, True])
def test_an_optimizer_that_steps_inside_backward(trace):
    def program():
        model = nn.Linear(2, 2)
        for each in model.parameters():
            own = torch.optim.Adam([each])
            each.register_post_accumulate_grad_hook(
                lambda _, own=own: own.step() or own.zero_grad()
            )
        for number in range(6):
            distance(model(torch.ones(2, 2)), number == 3).backward()

    error = fault_of(program, trace=trace)
    assert_blames_the_mark(error)
    assert error.details["run"] == 4


def test_a_module_that_is_called_with_other_weights():
    def program():
        model = nn.Linear(2, 2)
        fast = {name: (each - 9).sqrt() for name, each in model.named_parameters()}  # origin
        torch.func.functional_call(model, fast, torch.ones(2)).sum().backward()

    with pytest.raises(graphdbg.NumericsError) as raised:
        graphdbg.guard(program)()
    assert raised.value.details["origin"]["op_type"] == "sqrt"


def in_place(mean, weight, count):
    mean += (weight.detach() - mean) / count  # origin


def through_data(mean, weight, count):
    mean.data.mul_(0.5).add_(weight.data * 0 / count)  # origin


def assigned(mean, weight, count):
    mean.data = mean.data + (weight.data - mean.data) / count  # origin


def in_a_list(mean, weight, count):
    torch._foreach_add_([mean], [weight.detach() * 0 / count])  # origin


def averaging(update, bad, as_module=True, steps=5):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    average = copy.deepcopy(model).requires_grad_(False)
    means = [each if as_module else each.clone() for each in average.parameters()]
    for number in range(steps):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        update(means[0], model.weight, 0 if number == bad else 2)


@pytest.mark.parametrize("as_module", [True, False])
@pytest.mark.parametrize("update", [in_place, through_data, assigned, in_a_list])
def test_an_average_that_is_spoilt_between_steps(update, as_module, capsys):
    with graphdbg.guard():
        averaging(update, None, as_module)
    assert not capsys.readouterr().err
    for bad, trace in ((2, False), (2, True), (4, False)):
        assert_blames_the_mark(
            fault_of(lambda bad=bad: averaging(update, bad, as_module), trace=trace)
        )


def test_what_else_is_made_of_the_weights_between_steps_stops_nothing(capsys):
    history, kept = torch.zeros(3), []

    def logs(mean, weight, count):
        history[0] = weight.detach().sum() * 0 / count
        kept[:] = [mean + weight.detach() * 0 / count]

    with graphdbg.guard():
        averaging(logs, 2)
    said = capsys.readouterr().err
    assert said.count("Between two steps") == 1 and "test_any_loop.py" in said


def test_the_making_of_a_batch_is_blamed_though_an_average_was_updated_before():
    def program():
        model = trained()
        mean = model.weight.detach().clone()
        in_place(mean, model.weight, 2)
        x = (torch.ones(64) - 2).log()  # origin
        model(x).sum().backward()

    assert_blames_the_mark(fault_of(program))


def descends_by_grad(bad, done):
    model = nn.Linear(2, 2)
    for number in range(6):
        loss = distance(model(torch.ones(2, 2)), number == bad)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        with torch.no_grad():
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight -= 0.1 * gradient
        done.append(number)


def attacks_by_sign(bad, done):
    model, x = nn.Linear(2, 2).requires_grad_(False).eval(), torch.ones(2, 2)
    for number in range(6):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(distance(model(x), number == bad), x)
        x = x + 0.01 * (gradient > 0)
        done.append(number)


@pytest.mark.parametrize(("loop", "last"), [(descends_by_grad, 2), (attacks_by_sign, 3)])
def test_each_gradient_is_a_step_where_there_is_no_backward(loop, last, tmp_path):
    with graphdbg.record(dump_root=tmp_path):
        loop(None, [])
    assert sum("backward/" in str(x.graph.nodes) for x in graphdbg.open_dump(tmp_path).runs) == 6
    done = []
    error = fault_of(lambda: loop(3, done))
    assert_blames_the_mark(error)
    assert error.details["run"] == 4 and done[-1] == last


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_loop_of_torch_func(is_mapped):
    model = nn.Linear(2, 1)

    def loss_of(weights, x, y):
        wanted = y.log()  # origin
        return (torch.func.functional_call(model, weights, x) - wanted).square().mean()

    def program(bad):
        weights, gradients_of = dict(model.state_dict()), torch.func.grad(loss_of)
        if is_mapped:
            gradients_of = torch.func.vmap(gradients_of, (None, 0, 0))
        for number in range(5):
            found = gradients_of(weights, torch.ones(3, 2), torch.ones(3, 1) * (number != bad))
            weights = {k: x - 0.1 * found[k].sum_to_size(x.shape) for k, x in weights.items()}

    with graphdbg.guard():
        program(None)
    error = fault_of(lambda: program(3))
    assert_blames_the_mark(error)
    assert error.details["run"] == 4


def test_bad_gradients_that_the_program_never_looks_at_stop_it_before_its_end():
    done = []

    def program():
        x = torch.ones(2, requires_grad=True)
        for number in range(1000):
            (gradient,) = torch.autograd.grad(x.sqrt().sum(), x)  # origin
            x = (x - gradient).detach().requires_grad_()
            done.append(number)

    assert_blames_the_mark(fault_of(program))
    assert len(done) < 300


@pytest.mark.parametrize("critics", [1, 2])
def test_a_target_that_is_made_before_the_step_is_blamed(critics):
    def program():
        model, teacher = trained(), nn.Linear(64, 2)
        with torch.no_grad():
            target = (teacher(torch.ones(64)) - 99).log()  # origin
            for _ in range(critics - 1):
                target = target + teacher(torch.zeros(64))
        (model(torch.ones(64)) - target).sum().backward()

    assert_blames_the_mark(fault_of(program))


def test_the_making_of_an_evaluations_later_batch_is_blamed():
    @torch.no_grad()
    def program():
        model = nn.Linear(2, 2).eval()
        for x in (torch.tensor([1.0, 2.0]), torch.ones(2)):
            model((x - x.mean()) / x.std())  # origin

    assert_blames_the_mark(fault_of(program))


def test_the_making_of_a_batch_is_blamed_after_an_update_by_hand():
    def program():
        model = nn.Linear(2, 2)
        for number in range(4):
            x = torch.ones(3, 2)
            x[1] = 2.5 - number
            model(x.log()).sum().backward()  # origin
            with torch.no_grad():
                model.weight -= 0.1 * model.weight.grad

    error = fault_of(program)
    assert_blames_the_mark(error)
    assert "negative number" in error.details["cause"]


def samples_and_then_learns(model):
    x = torch.ones(64, requires_grad=True)
    (gradient,) = torch.autograd.grad(model(x).sum(), x)
    model((x - gradient / 0).detach()).sum().backward()  # origin


def attacks_through_data(model):
    noise = torch.zeros(64, requires_grad=True)
    for _ in range(2):
        model(noise).mul(0).sum().backward()
        noise.data = noise.data + noise.grad / noise.grad.norm()  # origin


@pytest.mark.parametrize("program", [samples_and_then_learns, attacks_through_data])
def test_a_fault_in_what_is_made_of_a_gradient(program):
    assert_blames_the_mark(fault_of(lambda: program(trained())))


def test_data_that_was_prepared_long_before_is_a_lead():
    def program():
        table = torch.ones(9, 64)
        table[7] = -1
        table = table.log()  # root
        model = trained()
        for row in table.tolist():
            model(torch.tensor(row)).sum().backward()
            torch.optim.SGD(model.parameters(), 0.0).step()

    links = fault_of(program).details["because"]
    assert any(linecache.getline(__file__, x["line"]).endswith("# root\n") for x in links)
