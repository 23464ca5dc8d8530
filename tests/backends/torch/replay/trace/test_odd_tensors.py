"""Tensors that are not plain, and results that are not tensors, under each way of watching."""

import ctypes
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

import graphdbg
from graphdbg.analysis.nan.diagnosis import diagnose
from graphdbg.analysis.nan.report import Report
from tests.support import next_line

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
WAYS = {
    "guard": lambda step, root: graphdbg.guard(step, dump_root=root),
    "trace": lambda step, root: graphdbg.guard(step, dump_root=root, trace=True),
    "record": graphdbg.record,
    "screen": lambda step, root: graphdbg.wrap(
        step, dump_root=root, commands=["run -f has_inf_or_nan"]
    ),
}


def healthy():
    return torch.tensor([[2.0, 3.0], [4.0, 5.0]])


def faulty():
    return torch.tensor([[2.0, 3.0], [-4.0, 5.0]])


def why(root):
    return Report(diagnose(graphdbg.open_dump(root).latest)).as_json()


@pytest.fixture(params=WAYS)
def watch(request, tmp_path, capsys):
    way = request.param

    def output():
        text = "".join(capsys.readouterr())
        assert [line for line in text.splitlines() if "could not be" in line] == []
        return text

    def passes(step, *arguments):
        result = WAYS[way](step, tmp_path)(*arguments)
        assert "filter hit" not in output()
        return result

    def catches(step, *arguments, origin="log", is_replayable=True):
        """`origin` is the op to be blamed, or None for any."""
        if way in ("guard", "trace"):
            with pytest.raises(graphdbg.NumericsError) as raised:
                WAYS[way](step, tmp_path)(*arguments)
            output()
            details = raised.value.details
        else:
            WAYS[way](step, tmp_path)(*arguments)
            assert ("filter hit" in output()) == (way == "screen")
            details = why(tmp_path)
        if is_replayable or way in ("trace", "record"):
            assert details["origin"], details
            assert origin in (None, details["origin"]["op_type"])

    return SimpleNamespace(passes=passes, catches=catches)


class Tagged(torch.Tensor):
    pass


class Opaque(torch.Tensor):
    """A wrapper that does not say where its values lie."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


class Wrapper(Opaque):
    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Wrapper(parts["inner"])


def nested(layout):
    return lambda x: torch.nested.as_nested_tensor([x[:1], x], layout=layout)


def in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


READABLE = {
    "coo": torch.Tensor.to_sparse,
    "uncoalesced": lambda x: torch.sparse_coo_tensor([[0, 0, 1, 1]], x.flatten(), (2,)),
    "csr": torch.Tensor.to_sparse_csr,
    "nested": nested(torch.strided),
    "jagged": nested(torch.jagged),
    "mkldnn": torch.Tensor.to_mkldnn,
    "e4m3": lambda x: x.to(torch.float8_e4m3fn),
    "e5m2": lambda x: x.to(torch.float8_e5m2),
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "negative": lambda x: torch.complex(x, x).conj().imag,
    "expanded": lambda x: x.expand(3, 2, 2),
    "subclass": lambda x: x.as_subclass(Tagged),
    "wrapper": Wrapper,
    "inference": in_inference_mode,
}
UNREADABLE = {
    "meta": lambda x: x.to("meta"),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "zero-size": lambda x: x[:0],
    "opaque": Opaque,
}
KINDS = READABLE | UNREADABLE


def contents(tensor):
    if isinstance(tensor, Opaque):
        return type(tensor), contents(tensor.inner)
    if tensor.is_meta:
        return tensor.shape
    if tensor.is_nested:
        return [each.tolist() for each in tensor.unbind()]
    plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return type(tensor), tensor.dtype, tensor.layout, plain.tolist()


class Calls(nn.Module):
    def __init__(self, function, kept=None):
        super().__init__()
        self.function = function
        self.register_buffer("kept", kept)

    def forward(self, x):
        return self.function(x)


@pytest.fixture(params=["inline", "in a module"])
def placed(request):
    def place(function):
        inner = Calls(function) if place.is_module else function
        return lambda x: inner(x)

    place.is_module = request.param == "in a module"
    return place


@pytest.mark.parametrize("kind", KINDS)
def test_an_odd_result(watch, placed, kind):
    step = placed(lambda x: KINDS[kind](x.log()).clone())
    assert contents(watch.passes(step, healthy())) == contents(step(healthy()))
    if kind in READABLE:
        watch.catches(step, faulty())


@pytest.mark.parametrize("kind", ["coo", "csr", "nested", "mkldnn"])
def test_a_fault_is_followed_through_packed_tensors(watch, placed, kind):
    def step(x):
        packed = (KINDS[kind](x.log()) * 2).mul_(3)
        return packed.to_padded_tensor(0) if packed.is_nested else packed.to_dense()

    watch.catches(placed(step), faulty())


@pytest.mark.parametrize("kind", ["coo", "csr", "nested"])
def test_a_fault_that_begins_in_a_packed_tensor(watch, placed, kind):
    watch.catches(placed(lambda x: KINDS[kind](x).sqrt()), faulty(), origin="sqrt")


@pytest.mark.parametrize("kind", KINDS)
def test_an_odd_argument(watch, kind):
    def step(x):
        return x.clone()

    given = KINDS[kind](healthy())
    assert contents(watch.passes(step, given)) == contents(given)
    if kind in READABLE:
        watch.catches(step, KINDS[kind](faulty().log()), origin=None)


@pytest.mark.parametrize("kind", KINDS)
def test_an_odd_buffer_hides_no_fault(watch, kind):
    model = Calls(lambda x: (model.kept.clone(), x.log())[1], KINDS[kind](healthy()))
    assert torch.equal(watch.passes(model, healthy()), healthy().log())
    watch.catches(model, faulty())


@pytest.mark.parametrize("kind", ["coo", "csr", "nested", "jagged", "mkldnn", "wrapper"])
def test_a_replay_does_not_write_to_an_odd_argument_again(watch, placed, kind):
    given, x = KINDS[kind](healthy()), faulty()
    watch.catches(placed(lambda pair: (pair[0].mul_(2), pair[1].log())[1]), (given, x))
    assert contents(given) == contents(KINDS[kind](healthy() * 2))


@pytest.mark.parametrize("size", [0, 4])
@pytest.mark.parametrize("whose", ["made", "argument", "weight"])
def test_a_storage_that_is_freed_or_shrunk(watch, placed, whose, size):
    def build():
        weight = nn.Parameter(torch.ones(2, 2))

        def step(x):
            doubled = x * 2
            result = (doubled * weight).log()
            {"made": doubled, "argument": x, "weight": weight}[whose].untyped_storage().resize_(
                size
            )
            return result

        return placed(step)

    assert torch.equal(watch.passes(build(), healthy()), (healthy() * 2).log())
    watch.catches(build(), faulty(), is_replayable=whose != "weight")


def test_a_storage_that_is_freed_between_steps(watch, placed):
    weight = nn.Parameter(torch.ones(2, 2))
    weight.untyped_storage().resize_(0)

    def step(x):
        weight.untyped_storage().resize_(16)
        weight.data.copy_(x)
        result = weight.log()
        weight.untyped_storage().resize_(0)
        return result

    assert torch.equal(watch.passes(placed(step), healthy()), healthy().log())
    watch.catches(placed(step), faulty())
    assert weight.untyped_storage().nbytes() == 0


def test_lazy_modules(watch):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(Calls(torch.log), nn.LazyLinear(3), nn.LazyBatchNorm1d())

        def step(x):
            loss = model(x).square().sum()
            loss.backward()
            return loss, model[1].weight.grad

        return step

    ours, bare = watch.passes(build(), healthy()), build()(healthy())
    assert all(map(torch.equal, ours, bare))
    watch.catches(build(), faulty())


def test_a_lazy_module_that_is_never_called(watch):
    model = Calls(torch.log)
    model.spare = nn.LazyBatchNorm1d()
    assert torch.equal(watch.passes(model, healthy()), healthy().log())
    watch.catches(model, faulty())


def test_sparse_gradients(watch):
    def step(x):
        table = nn.Parameter(x)
        nn.functional.embedding(torch.tensor([1]), table, sparse=True).log().sum().backward()
        return table.grad

    assert contents(watch.passes(step, healthy())) == contents(step(healthy()))
    watch.catches(step, faulty())


def with_tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, torch.ones(2, 2)).sqrt()).tangent


TRANSFORMS = {
    "vmap": torch.func.vmap(torch.sqrt),
    "grad": torch.func.grad(lambda x: x.sqrt().sum()),
    "vmap of grad": torch.func.vmap(torch.func.grad(lambda x: x.sqrt().sum())),
    "vmap of a module": torch.func.vmap(Calls(torch.sqrt)),
    "jacrev": torch.func.jacrev(torch.sqrt),
    "jvp": lambda x: torch.func.jvp(torch.sqrt, (x,), (torch.ones(2, 2),))[1],
    "functionalize": torch.func.functionalize(lambda x: x.clone().sqrt_()),
    "forward mode": with_tangent,
    "inference mode": torch.inference_mode()(lambda x: x.sqrt().mul_(2)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(watch, placed, name):
    step = placed(TRANSFORMS[name])
    assert torch.equal(watch.passes(step, healthy()), step(healthy()))
    watch.catches(step, faulty(), origin="sqrt")


@dataclass
class Fields:
    value: object


@dataclass(slots=True, frozen=True)
class SlottedFields:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("unset", "value")

    def __init__(self, value):
        self.value = value


def value_of(holder):
    return holder.value


HOLDERS = {
    "dataclass": (Fields, value_of),
    "dataclass with slots": (SlottedFields, value_of),
    "namedtuple": (namedtuple("Named", "value"), value_of),
    "object": (Plain, value_of),
    "list in an object": (lambda x: Plain([x]), lambda holder: holder.value[0]),
    "objects in an object": (lambda x: Plain({0: Slotted(x)}), lambda x: x.value[0].value),
    "object with slots": (Slotted, value_of),
    "namespace": (lambda x: SimpleNamespace(value=x), value_of),
    "defaultdict": (lambda x: defaultdict(list, value=x), lambda holder: holder["value"]),
    "set": (lambda x: {x}, lambda holder: next(iter(holder))),
    "frozenset": (lambda x: frozenset([x]), lambda holder: next(iter(holder))),
    "deque": (lambda x: deque([x]), lambda holder: holder[0]),
}
NUMBERS = {
    "item": lambda x: x.sum().item(),
    "complex item": lambda x: torch.complex(x, x).sum().item(),
    "numpy": torch.Tensor.numpy,
    "tolist": torch.Tensor.tolist,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_result_in_a_holder(watch, placed, name):
    put, take = HOLDERS[name]
    step = placed(lambda x: put(x.log()))
    assert torch.equal(take(watch.passes(step, healthy())), healthy().log())
    watch.catches(step, faulty())


@pytest.mark.parametrize("name", HOLDERS)
def test_a_module_is_given_a_holder(watch, name):
    put, take = HOLDERS[name]
    model = Calls(lambda holder: take(holder).log().sum())
    watch.catches(lambda x: model(put(x * 2)), faulty())


def test_a_result_at_any_depth(watch):
    def step(x):
        result = [x.log()]
        for _ in range(20):
            result = [Plain(result)]
        result.append(result)
        return result

    watch.catches(step, faulty())


def test_a_replay_adds_nothing_to_a_history(watch):
    recent, by_name = deque([1], maxlen=3), defaultdict(list)

    def note(given):
        given[1].append(2)
        given[2]["x"].append(3)
        return given[0].log()

    watch.catches(Calls(note), (faulty(), recent, by_name))
    assert list(recent) == [1, 2] and by_name == {"x": [3]}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_result_on_the_host(watch, placed, name):
    step = placed(lambda x: NUMBERS[name](x.log()))
    assert np.array_equal(watch.passes(step, healthy()), step(healthy()))
    watch.catches(step, faulty())


def by_row(out, k, row):
    out[k] = row


def by_column(out, k, row):
    out.view(2, -1, len(out))[:, :, k] = row.view(2, -1)


FILLERS = {
    "row": by_row,
    "column": by_column,
    "index_copy_": lambda out, k, row: out.index_copy_(0, torch.tensor([k]), row[None]),
    "index_put_": lambda out, k, row: out.index_put_((torch.tensor([k]),), row[None]),
}


@pytest.mark.parametrize("start", [torch.empty, torch.zeros])
@pytest.mark.parametrize("name", FILLERS)
def test_filling_row_by_row_makes_a_dump_that_grows_linearly(tmp_path, name, start):
    lines = []

    def step(rows):
        out = start(rows.shape)
        for k in range(len(rows)):
            lines.append(next_line())
            row = rows[k].log()
            FILLERS[name](out, k, row)
        return out

    sizes = []
    for count in (16, 64):
        rows, root = torch.rand(count, 1024) + 1, tmp_path / str(count)
        rows[5, 7] = -1
        result = graphdbg.record(step, root)(rows)
        torch.testing.assert_close(result, step(rows), rtol=0, atol=0, equal_nan=True)
        origin = why(root)["origin"]
        assert (origin["node"], origin["line"]) == ("log_5", lines[0])
        sizes.append(sum(each.stat().st_size for each in root.rglob("*") if each.is_file()))
    assert sizes[1] < 5 * sizes[0] and sizes[1] < 20 * rows.nbytes


@pytest.fixture
def empty_gives_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", FILLERS)
def test_what_a_tensor_held_before_it_was_filled_is_no_fault(watch, name, empty_gives_nan):
    def step(rows):
        out = torch.empty(2, 2)
        for k in range(2):
            FILLERS[name](out, k, rows[k].log())
        return out

    assert torch.equal(watch.passes(step, healthy()), step(healthy()))
    watch.catches(step, faulty())


@pytest.mark.parametrize("trace", [False, True])
def test_the_infinities_in_a_kernels_workspace_are_no_faults(trace, tmp_path, capsys):
    def step(scores):
        labels, sizes = torch.tensor([[1, 2]]), ([5], [2])
        nn.functional.ctc_loss(scores.log_softmax(2), labels, *sizes).backward()

    scores = torch.randn(5, 1, 3, requires_grad=True)
    if trace:
        graphdbg.record(step, tmp_path)(scores)
        run = graphdbg.open_dump(tmp_path).latest
        assert not run.non_finite and any("workspace" in (x.missing or "") for x in run.records)
    else:
        graphdbg.wrap(step, commands=["run -f has_inf_or_nan"])(scores)
        assert "filter hit" not in capsys.readouterr().out


def test_a_weight_that_is_freed_and_gathered_again_keeps_the_values_that_ops_saw(tmp_path):
    weight = torch.ones(64)

    def step(x):
        product = weight * x
        weight.untyped_storage().resize_(0)
        weight.untyped_storage().resize_(weight.nbytes)
        ctypes.memset(
            weight.untyped_storage().data_ptr(), 255, weight.nbytes
        )  # as leftovers may be
        return product + weight.copy_(x)

    graphdbg.record(step, tmp_path)(torch.full((64,), 2.0))
    run = graphdbg.open_dump(tmp_path).latest
    assert not run.non_finite and run.tensor("weight").tolist() == [1] * 64
