"""Pins the private API, so that a new PyTorch fails here and says what moved."""

import inspect
import sys

import torch

from graphdbg.backends.torch import private


def test_a_backward_op_leads_to_its_forward_op_and_a_call_to_its_module():
    seen = {}

    class Mode(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            node = private.running_backward_node()
            number = (
                private.forward_sequence_number(node)
                if node
                else private.next_sequence_number() - 1
            )
            seen[private.schema_of(op).name] = (number, sys._getframe(2).f_code)
            return op(*args, **kwargs or {})

    x = torch.ones((), requires_grad=True)
    with Mode():
        torch.nn.Tanh()(x).backward()
    assert seen["aten::tanh_backward"][0] == seen["aten::tanh"][0]
    assert seen["aten::tanh"][1] is private.MODULE_CALL


def test_an_op_without_its_wrapper():
    assert private.callable_of(torch.ops.aten.neg.default)(torch.ones(())) == -1


def test_a_write_to_a_view_leads_to_its_forward_op():
    base = torch.ones(2, requires_grad=True).clone()
    view, number = base[:1], private.next_sequence_number()
    view.tanh_()
    assert private.forward_sequence_number(base.grad_fn) == number


def test_the_optimizer_hook_comes_and_goes():
    optimizer, seen = torch.optim.SGD([torch.ones(1, requires_grad=True)]), []
    with private.before_optimizer_step(lambda each, *_: seen.append(each)):
        optimizer.step()
    optimizer.step()
    assert seen == [optimizer]


def test_quiet_hides_ops_from_modes_and_autograd():
    class Loud(private.DispatchMode):
        def __torch_dispatch__(self, *_):
            raise AssertionError

    x = torch.ones(1, requires_grad=True)
    with Loud(), private.Quiet():
        y = x * 2
    assert not y.requires_grad and torch.is_grad_enabled()


def test_a_mode_goes_under_the_programs_own_and_leaves_from_there():
    ours, theirs = torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode()
    with theirs:
        private.FUNCTION_MODES.add(ours)
        assert private.FUNCTION_MODES.modes() == [ours, theirs]
        assert private.FUNCTION_MODES.remove(ours) and not private.FUNCTION_MODES.remove(ours)
    assert not private.FUNCTION_MODES.modes()


def test_what_the_thread_is_doing():
    seen = []

    def look(x):
        seen.append((private.in_backward(), private.in_function_transform()))
        return x

    x = torch.ones(1, requires_grad=True)
    x.register_hook(look)
    look(x).backward()
    torch.vmap(look)(x)
    assert seen == [(False, False), (True, False), (False, True)]
    assert not private.is_building_a_graph()
    with torch._subclasses.FakeTensorMode():
        assert private.is_fake() and private.is_building_a_graph()


def test_versions_storages_and_stand_ins():
    weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.note = "kept"
    twin = private.same_kind(weight, weight, requires_grad=False)
    assert (type(twin), twin.note, twin.requires_grad) == (torch.nn.Parameter, "kept", False)
    assert private.storage_key(twin) == private.storage_key(weight)
    assert private.norms([twin.half()])[0].item() == 5
    twin.zero_()
    assert (private.version_of(twin), private.version_of(weight)) == (1, 0)


def test_the_parts_of_a_module():
    module = torch.nn.BatchNorm1d(1)
    (parameters, buffers), children = private.weights_of(module), private.submodules_of(module)
    assert "weight" in parameters and "running_mean" in buffers and not children
    assert private.compiled_from(torch.compile(module)) is module and private.may_compile()
    assert not private.is_compiled(module) and not private.is_replica(module)
    assert private.is_replica(module._replicate_for_data_parallel())
    module.compile()
    assert private.is_compiled(module)


def test_the_places_where_graphdbg_steps_in():
    torch.compile(abs)
    module, owner, name = private.GRAPH_COMPILER
    assert callable(getattr(getattr(sys.modules[module], owner), name))
    assert inspect.unwrap(getattr(*private.BACKWARD_ENGINE)) is private.BACKWARD
    assert callable(getattr(*private.NEXT_BATCH))
    assert issubclass(torch.autograd.Function, private.CUSTOM_FUNCTION[0])


def test_quiet_can_be_left_from_outside():
    private.Quiet().__enter__()
    with private.Quiet():
        assert private.is_quiet()
    assert private.is_quiet() and not torch.is_grad_enabled()
    private.leave_quiet()
    assert not private.is_quiet() and torch.is_grad_enabled()


def test_hooks_owners_and_a_scalers_flags():
    weight, x = torch.ones(1, requires_grad=True), torch.full((1,), torch.inf)
    assert not private.hooks_of(weight) and private.base_of(x[:1]) is x
    weight.register_hook(torch.clone)
    owners, loss = private.count_owners(x), weight * x
    assert private.hooks_of(weight) and (owners, private.count_owners(x)) == (1, 2)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD([weight]))
    assert [each.item() for each in private.overflow_flags(scaler, ())] == [1]


def test_the_users_of_a_storage_are_counted():
    tensor = torch.ones(4)
    key, counts = private.storage_key(tensor), []
    held = [tensor.untyped_storage()]
    for make in (lambda: None, lambda: tensor.data, lambda: tensor[1:], tensor.numpy):
        held.append(make())
        counts.append(private.count_users(key))
    assert counts == ([2, 3, 4, 5] if torch.__version__ >= "2.8" else [0] * 4)


def test_the_layers_of_a_tensor_in_transforms():
    x, seen = torch.ones(2, 3), []

    def look(row):
        with private.outside_transforms():
            seen.append((private.layers_of(row), private.in_function_transform()))
        return row.sum()

    torch.func.vmap(torch.func.grad(look))(x)
    ((layers, is_inside),) = seen
    assert len(layers) == 3 and layers[-1] is x and not is_inside


def test_copies_and_the_only_function_mode():
    given = [torch.ones(2), torch.zeros(3)]
    copies = private.copies(given)
    assert all(map(torch.equal, given, copies)) and copies[0].data_ptr() != given[0].data_ptr()
    assert private.only_function_mode() is None and private.is_plain_eager()
    with torch.device("cpu"):
        assert private.only_function_mode() is private.FUNCTION_MODES.top() is not None
    assert private.accelerator().type != "cpu" or not torch.accelerator.is_available()


def test_dynamos_copy_of_the_tensor_methods():
    torch.compile(abs)
    assert torch.__version__ < "2.7" or private.dynamos_tensor_methods()["to"] is torch.Tensor.to


def test_what_small_steps_rely_on():
    module, x = torch.nn.Tanh(), torch.ones(2, requires_grad=True)
    assert private.compiled_call_of(module) is None and private.call_of(module)(x).equal(x.tanh())
    assert private.flattened([x, torch.zeros(1, 1)]).tolist() == [1, 1, 0]
    assert not private.quiet_clone(x).requires_grad
    with torch.device("meta"), private.Unheard():
        assert torch.ones(1).is_cpu
