"""The adapter against PyTorch's own samples of each op, forward, backward and in place.

Importing the samples changes global settings, so this file runs itself as a program.
To look at a few ops: `python -m tests.backends.torch.replay.trace.test_op_samples add linalg.svd`.
"""

import atexit
import contextlib
import copy
import gc
import io
import json
import os
import random
import sys
import tempfile
import threading
import warnings
from collections import Counter
from itertools import islice
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import graphdbg
from graphdbg.backends.torch import private
from graphdbg.backends.torch import step as steps
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.replay.trace.events import given_to
from graphdbg.backends.torch.replay.trace.tracer import Tracer
from graphdbg.session import base, dumping
from graphdbg.system import notices
from tests.support import ROOT, python

SAMPLES_PER_OP = {torch.float32: 2, torch.complex64: 1}
UNINITIALIZED = {
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
}  # fmt: skip
ROUNDED = {"cumprod", "masked.prod", "masked_fill", "prod"}
"""Under any dispatch mode, autograd takes another formula for their gradients."""
MASKING = {"masked.log_softmax", "masked.logaddexp"}
"""They give an infinity on purpose, which guard lets pass."""


def tensors_among(nest):
    return [each for each in tree_leaves(nest) if isinstance(each, torch.Tensor)]


def copied(nest, with_grad=True):
    """With the same strides, on which a kernel's choice of path depends."""

    def one(tensor):
        make = copy.deepcopy if tensor.layout is torch.strided else torch.clone
        return make(tensor.detach()).requires_grad_(with_grad and tensor.requires_grad)

    return tree_map_only(torch.Tensor, one, nest)


def dense(tensor):
    if tensor.dtype is torch.float32 and tensor.layout is torch.strided and not tensor.is_neg():
        return tensor.detach()
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return tensor.to(torch.complex64) if tensor.dtype is torch.complex32 else tensor


def bits(tensor):
    values = dense(tensor)
    if values.dtype in (torch.float32, torch.int64, torch.bool):  # NumPy would pin the original
        return tensor.dtype, tuple(tensor.shape), values.clone().numpy().tobytes()
    flat = torch.empty(tensor.shape, dtype=values.dtype).copy_(values).view(-1)
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def are_same(ours, bare, within_rounding=False):
    ours, bare = tree_leaves(ours), tree_leaves(bare)
    if len(ours) != len(bare):
        return False
    for x, y in zip(ours, bare, strict=True):
        if not isinstance(y, torch.Tensor):
            is_same = repr(x) == repr(y)
        elif within_rounding:
            known = dense(y).isfinite()  # another formula also spreads a NaN less far
            is_same = torch.allclose(dense(x)[known], dense(y)[known], 1e-4, 1e-4)
        else:
            is_same = bits(x) == bits(y)
        if not is_same:
            return False
    return True


def holds(test, nest):
    numbers = [torch.tensor(x) for x in tree_leaves(nest) if isinstance(x, float | complex)]
    return any(test(dense(each)).any() for each in [*tensors_among(nest), *numbers])


def step_for(function):
    def step(args, kwargs):
        result = function(*args, **kwargs)
        roots = [x for x in tensors_among(result) if x.requires_grad]
        if roots:
            roots = [x if x.layout is torch.strided else x.to_dense() for x in roots]
            seeds = [torch.linspace(1, 2, x.numel()).view(x.shape).to(x.dtype) for x in roots]
            torch.autograd.backward(roots, seeds)
        return result

    return step


class Call:
    """One call on copies of the arguments, and all that it left behind."""

    def __init__(self, step, arguments):
        self.arguments = copied(arguments)
        self.result = self.error = None
        torch.default_generator.manual_seed(0)
        with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
            try:
                self.result = step(*self.arguments)
            except Exception as error:
                self.error = error
        self.said = said.getvalue()
        self.random_state = torch.get_rng_state()
        self.gradients = [x.grad for x in tensors_among(self.arguments) if x.is_leaf]


class Auditor(Tracer):
    """Notes each op that changes a tensor which the tracer does not take to be written."""

    unseen: ClassVar[set] = set()

    def run(self, operator, event, op, args, kwargs):
        given = given_to(operator, args, kwargs)
        written = tensors_in([given[place] for place in operator.written_in(given)])
        with private.Quiet():
            known = {private.storage_key(x) for x in written if private.has_storage(x)}
            plain = (x for x in tensors_in(given) if private.has_storage(x) and x.data_ptr())
            before = [(x, bits(x)) for x in plain if private.storage_key(x) not in known]
        result = super().run(operator, event, op, args, kwargs)
        with private.Quiet():
            if any(bits(tensor) != old for tensor, old in before):
                self.unseen.add(operator.name)
        return result


def problems_of(name, step, arguments, bare, root):
    """Pairs of a check and what is wrong."""
    felt = [bare.result, bare.gradients]
    has_nan, is_finite = holds(torch.isnan, felt), not holds(lambda x: ~x.isfinite(), felt)
    ways = {
        "guard": graphdbg.guard(step, dump_root=root),
        "trace": graphdbg.guard(step, dump_root=root, trace=True),
        "screen": graphdbg.wrap(step, dump_root=root, commands=["run -f has_inf_or_nan"]),
    }
    for way, watched in ways.items():
        steps.Tracer = Auditor if way == "trace" else Tracer
        call = Call(watched, arguments)
        is_caught = isinstance(call.error, graphdbg.NumericsError)
        rounds = way != "guard" and name in ROUNDED
        if "could not be" in call.said or (call.error and not is_caught):
            yield "results", f"{way}: {call.error!r} {call.said[-200:]}"
            continue
        if not is_caught and not are_same(call.result, bare.result, rounds):
            yield "results", f"{way}: another result"
        if not are_same(call.gradients, bare.gradients, rounds):
            yield "results", f"{way}: other gradients"
        if not are_same(call.arguments, bare.arguments, rounds):
            yield "state", f"{way}: other inputs"
        if not torch.equal(call.random_state, bare.random_state):
            yield "state", f"{way}: another random state"
        if way == "screen":
            if not is_finite and "filter hit" not in call.said:
                yield "faults", "screen: no stop"
        elif is_caught and is_finite and not holds(lambda x: ~x.isfinite(), bare.arguments):
            yield "faults", f"{way}: a false alarm"
        elif is_caught and call.error.details.get("origin") is None:
            yield "faults", f"{way}: no origin: {call.error.report[:200]}"
        elif not is_caught and not is_finite and (has_nan or name not in MASKING):
            yield "faults", f"{way}: missed {'a NaN' if has_nan else 'an infinity'}"
    while Auditor.unseen:
        yield "writes", Auditor.unseen.pop()


def with_nan(arguments):
    """None if there is nowhere to put one."""
    arguments = copied(arguments)
    for tensor in tensors_among(arguments):
        is_float = tensor.is_floating_point() or tensor.is_complex()
        if is_float and tensor.numel() and tensor.layout is torch.strided:
            tensor.detach()[(0,) * tensor.ndim] = torch.nan
            return arguments
    return None


def cases_of(op, dtype):
    """Triples of a label, a function and its arguments."""
    with_grad = op.supports_autograd and op.supports_dtype(dtype, "cpu")
    with_grad = with_grad and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(islice(op.sample_inputs("cpu", dtype, requires_grad=with_grad), 40))
    chosen = random.Random(0).sample(range(len(samples)), min(SAMPLES_PER_OP[dtype], len(samples)))
    planted = None
    takes_nan = "polynomial" not in op.name  # their kernels give no stable result for one
    for k in chosen:
        arguments = ((samples[k].input, *samples[k].args), samples[k].kwargs)
        yield f"sample {k}", op.op, arguments
        if takes_nan and planted is None and (planted := with_nan(arguments)):
            yield f"sample {k} with a NaN", op.op, planted
            if op.inplace_variant and not samples[k].broadcasts_input:
                yield f"sample {k} in place", op.inplace_variant, copied(arguments, False)
                if dtype is torch.float32:
                    yield f"sample {k} in place, NaN", op.inplace_variant, copied(planted, False)


def main(names, root):
    from torch.testing._internal import common_methods_invocations as samples
    from torch.testing._internal import common_utils

    gc.freeze()  # each full collection would walk all of that module
    warnings.simplefilter("ignore")
    # Random ops would otherwise seed the generator themselves, and hide a replay that does not.
    samples.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    common_utils.extract_test_fn = lambda: None  # a slow search of the stack, for each op
    torch.manual_seed = torch.default_generator.manual_seed  # it notes a stack for each device
    # Two walks over all modules, and one over all exit handlers, for each of many observers.
    base.remember_sources = base.leads.note_earlier_warnings = lambda: None
    atexit.register = lambda function: function
    # Each of 10,000 observers would start a thread to show progress, and store the sources anew.
    idle = SimpleNamespace(start=lambda: None, is_alive=lambda: False)
    notices.threading = SimpleNamespace(Event=threading.Event, Thread=lambda **_: idle)
    new_writer, writers = dumping.DumpWriter, []
    dumping.DumpWriter = lambda *_, **__: writers[-1]
    gc.set_threshold(20_000)
    problems, counts = {"results": [], "writes": [], "faults": [], "state": []}, Counter()
    for number, op in enumerate(samples.op_db):
        if number % 32 == 0:  # a write takes longer in a root with thousands of faults
            writers.append(new_writer(f"{root}/{number}", max_bytes=10**8))
        if op.name in UNINITIALIZED or (names and op.name not in names):
            continue
        for dtype in SAMPLES_PER_OP:
            if not op.supports_dtype(dtype, "cpu"):
                continue
            print("at", op.full_name, dtype, file=sys.stderr)  # the last one tells of a crash
            for label, function, arguments in cases_of(op, dtype):
                step = step_for(function)
                bare = Call(step, arguments)
                if bare.error:  # many ops refuse a NaN
                    continue
                counts["cases"] += 1
                counts["faulty"] += holds(torch.isnan, [bare.result, bare.gradients])
                for check, problem in problems_of(op.name, step, arguments, bare, root):
                    problems[check].append(f"{op.full_name} {dtype} {label}: {problem}")
                    print(check, problems[check][-1], file=sys.stderr)
    print(json.dumps({**problems, **counts}), flush=True)


@pytest.mark.slow
def test_every_op_is_left_as_it_is_and_every_fault_is_found():
    module = "tests.backends.torch.replay.trace.test_op_samples"
    done = python("-m", module, cwd=ROOT, timeout=1800, preload="torch")
    assert done.returncode == 0, done.stderr[-2000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found.pop("cases") > 2700 and found.pop("faulty") > 700
    assert found == {"results": [], "writes": [], "faults": [], "state": []}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1:], folder)
    os._exit(0)  # each prompt that is still waiting for a fault would say so
