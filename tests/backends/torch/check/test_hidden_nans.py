"""Decisions in places where no mode is listening at first."""

from functools import partial

import pytest
import torch
from torch import nn

import graphdbg
from tests.backends.torch.support import assert_blames_the_mark, fault_of, scripted


class Router(nn.Linear):
    def forward(self, x, routes: bool):
        y = nn.functional.linear(x, self.weight)
        if routes:
            scores = (-y.abs()).log()  # origin
            return y * scores.argmax()
        return y


class Gate(nn.Linear):
    def forward(self, x, routes):
        y = super().forward(x)
        return y * ((-y.abs()).log() > 0) if routes else y  # origin


def levels(y):
    return (-y.abs()).log().long()  # origin


class Rounder(nn.Linear):
    def forward(self, x, routes):
        return self._rounded(super().forward(x)) if routes else x

    def _rounded(self, y):
        return y + levels(y)


class Rare(nn.Linear):
    """It hides a NaN in the way that it is given, and no name in its code leads there."""

    def forward(self, x, routes):
        scores = (-super().forward(x).abs()).log()  # origin
        return x + self.ways[0](scores) if routes else x


LIBRARY = """
class Choices:
    def best(self, y):
        return torch.argmax(y)

choices = Choices()
hide = lambda y: {}
"""


def library(expression):
    names = {"torch": torch}
    exec(compile(LIBRARY.format(expression), "/site-packages/other/code.py", "exec"), names)
    return names["hide"]


class Helper:
    def __call__(self, y):
        return self.best(y)

    def best(self, y):
        return torch.max(y, 0)[1]


def assigned(y):
    indices = torch.zeros(2, dtype=torch.long)
    indices[:] = y
    return indices


WAYS = {
    "equal": library("y == 0"),
    "unequal": lambda y: y != 0,
    "a library's cast": library("y.to(torch.int32)"),
    "a library's copy": library("torch.zeros(2, dtype=torch.long).copy_(y)"),
    "a library's function": library("torch.bucketize(y, torch.ones(1))"),
    "a cast to another tensor's dtype": library("y.type_as(torch.arange(1))"),
    "a library's object": library("choices.best(y)"),
    "a function by its name": lambda y: getattr(torch, "ARGMAX".lower())(y),
    "a truth value": lambda y: y.bool(),
    "a built-in function": torch.argmax,
    "an unbound method": torch.Tensor.long,
    "a partial": partial(torch.gt, other=0),
    "a closure": (lambda pick: lambda y: pick(y))(torch.argmin),
    "an object": Helper(),
    "an assignment": assigned,
}


def rarely(model, *more):
    with torch.no_grad():
        for routes in (False, False, False, True):
            model(torch.ones(2), routes, *more)


@pytest.mark.parametrize("kind", [Router, Gate, Rounder])
def test_a_branch_that_did_not_run_the_first_time(kind):
    assert_blames_the_mark(fault_of(lambda: rarely(kind(2, 2))))


@pytest.mark.parametrize("way", WAYS)
def test_however_that_branch_comes_to_its_decision(way):
    model = Rare(2, 2)
    model.ways = [WAYS[way]]
    assert_blames_the_mark(fault_of(lambda: rarely(model)))


@pytest.mark.parametrize("way", ["equal", "a cast to another tensor's dtype", "a library's object"])
def test_also_after_something_has_been_compiled(way):
    def program():
        torch.compiler.reset()
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
        rarely(model)

    model = Rare(2, 2)
    model.ways = [WAYS[way]]
    assert_blames_the_mark(fault_of(program))


class Told(nn.Linear):
    pick = abs

    def forward(self, x, pick=None):
        scores = (-x).log()  # origin
        return x + (pick or self.pick)(scores).nan_to_num()


@pytest.mark.parametrize("is_an_argument", [True, False])
def test_a_function_that_comes_later(is_an_argument):
    @torch.no_grad()
    def program():
        model = Told(2, 2)
        for _ in range(3):
            model(-torch.ones(2))
        if not is_an_argument:
            model.pick = torch.argmax
        model(torch.ones(2), torch.argmax if is_an_argument else None)

    assert_blames_the_mark(fault_of(program))


def test_a_hook_that_comes_later():
    def hook(module, given, y):
        return y + torch.argmax((y - 9).log()) if given[0][0] else y  # origin

    @torch.no_grad()
    def program():
        model = nn.Linear(2, 2)
        for call in range(6):
            if call == 2:
                model.register_forward_hook(hook)
            model(torch.ones(2) * (call == 5))

    assert_blames_the_mark(fault_of(program))


def test_a_decision_in_an_autograd_function():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return (x > 0).float()

    @torch.no_grad()
    def program():
        Spike.apply((nn.Linear(2, 2)(torch.ones(2)) - 9).log()).sum().item()  # origin

    assert_blames_the_mark(fault_of(program))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it compiles no subclass")
def test_the_heard_methods_break_no_graph():
    class Plain(torch.Tensor):
        pass

    def decides(y):
        return y * y.argmax() + (y == 0).to(torch.float32) + torch.Tensor.long(y)

    graphs, model = [], Rare(2, 2)
    compiled = torch.compile(decides, backend=lambda x, _: graphs.append(x) or x, fullgraph=True)
    model.forward = compiled
    with graphdbg.guard():
        for x in (torch.ones(2), torch.ones(2).as_subclass(Plain)) * 2:
            assert model(x).equal(decides(x))
    assert len(graphs) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [scripted, lambda x: torch.compile(x, backend="eager")])
def test_a_decision_in_compiled_code_is_said_to_be_unseen(make, capsys):
    with graphdbg.guard():
        make(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))(torch.ones(2))
    assert not capsys.readouterr().err
    with graphdbg.guard():
        make(Router(2, 2))(torch.ones(2), True)
    assert "Compiled or scripted code compares floats" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "is_said"), [(Router, True), (Gate, True), (nn.Linear, False)])
def test_so_is_one_that_was_compiled_before_the_watching(kind, is_said, capsys):
    model = torch.compile(kind(2, 2), backend="eager")
    given = [torch.ones(2), False][: 1 + is_said]
    model(*given)
    with graphdbg.guard():
        model(*given)
    assert ("compiled before the watching" in capsys.readouterr().err) == is_said


def test_a_deciding_method_is_the_same_function_for_a_subclass():
    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x, seen = torch.ones(2).as_subclass(Noting), []
    bare, to = x > 0, torch.Tensor.to
    _ = x == 0, x.long()
    expected = list(seen)
    with graphdbg.guard():
        watched = x > 0
        _ = x == 0, x.long()
        assert torch.Tensor.to is to
        assert torch.ones(2).__gt__("text") is NotImplemented
        nn.Linear(2, 2)(torch.ones(2))
    assert all(seen.count(each) >= 2 for each in expected) and bare.equal(watched)


class Buckets(nn.Linear):
    """As T5 does, it casts the log of zero to an integer, and drops that."""

    def forward(self, x, places=None):
        places = torch.arange(len(x)) if places is None else places
        large = places.float().log().long()
        return super().forward(x) + torch.where(places < 1, places, large)[:, None]


@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_harmless_decision_of_constants_is_replayed_only_once(is_fixed, capsys):
    model, calls = Buckets(2, 2), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters())
    with graphdbg.guard():
        for length in range(2, 8):
            places = None if is_fixed else torch.tensor(range(length))
            model(torch.ones(length, 2), places).sum().backward()
            optimizer.step()
    assert len(calls) == 6 + (1 if is_fixed else 6)
    assert ("being replayed" in capsys.readouterr().err) != is_fixed


@pytest.mark.parametrize("name", ["any", "all", "count_nonzero", "logical_not", "signbit"])
def test_the_truth_of_a_nan_is_no_answer(name):
    @torch.no_grad()
    def program():
        logs = (-nn.Linear(2, 2)(torch.ones(2)).abs()).log()  # origin
        getattr(logs, name)().tolist()

    assert_blames_the_mark(fault_of(program))


@pytest.mark.parametrize("take", [float, lambda x: x.item()])
def test_a_nan_that_a_module_compares_in_python_is_said(take, capsys):
    class Choosing(nn.Linear):
        def forward(self, x):
            return super().forward(x) if take(x.log().sum()) > 0 else x

    with graphdbg.guard(), torch.no_grad():
        model = Choosing(2, 2)
        model(torch.ones(2))
        assert not capsys.readouterr().err
        model(-torch.ones(2))
    assert f"At {__file__}:" in capsys.readouterr().err
