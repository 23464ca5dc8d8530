"""Follows gradients from the backward pass to the update, where no step's log can see them."""

import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.weak import WeakIdKeyDictionary

from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.patches import Installation, census, patch
from graphdbg.backends.torch import measuring, private, tensors
from graphdbg.backends.torch.check.candidates import weights_of
from graphdbg.backends.torch.internal import Internal
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.model.graph import Stack
from graphdbg.model.ordering import reachable
from graphdbg.model.probe import UPDATES_FOLLOWED

_MOST_PASSES = 256
"""Backward passes that are followed for one weight, whether or not updates come between."""
_SAMPLE = 256
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BY_HAND = 0
"""In place of an optimizer's id."""


@dataclass(eq=False)
class Account:
    """Of one weight. The account itself identifies the weight, since an id may be reused."""

    is_loaded: bool = False
    start: int | None = None
    """Its fingerprint at the first backward pass."""
    passes: int = 0
    updates: int = 0
    made: float | None = None
    """The norm of the gradient after the latest backward pass, if no update has come since."""
    gradient: float | None = None
    rate: float | None = None
    is_stale: bool = False
    was_cleared: bool = False
    cleared_at: Stack = ()
    updated_at: Stack = ()
    used: dict[int, tuple[weakref.ref[Any], int | None]] = field(default_factory=dict)
    """For each optimizer, the gradient that it took last, for as long as nothing has cleared that.
    With it comes its version, until a backward pass adds to it."""
    sample: Any = None
    """A few elements of the weight and of its gradient, which can show an update made by hand."""


accounts = WeakIdKeyDictionary()
optimizers: WeakKeyDictionary[Any, Stack] = WeakKeyDictionary()
"""Each with where it was made."""
reached: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The tensors that the latest backward pass went to, which no module need know of."""
collators: set[Any] = set()
"""Of the data loaders that were used. None stands for any of the program's own."""


def account_of(weight: Any) -> Account:
    return accounts.get(weight) or accounts.setdefault(weight, Account())  # type: ignore[no-any-return]


def gradient_norms(weights: Iterable[Any]) -> list[float | None]:
    gradients = [each.grad for each in weights]
    squares = iter(measuring.squares_of([each for each in gradients if each is not None]))
    return [None if each is None else next(squares) ** 0.5 for each in gradients]


def fingerprint(weight: Any) -> int:
    """The sum of its bits, which shows even a change in the last place of one element."""
    with private.Quiet():
        plain = torch.view_as_real(weight.detach()) if weight.is_complex() else weight.detach()
        bits = plain.view(_BITS[plain.element_size()])
        return int(bits.sum(dtype=torch.int64 if bits.element_size() == 8 else torch.int32))


def _followed(weights: Iterable[Any]) -> list[Any]:
    pairs = ((x, account_of(x)) for x in weights if x.requires_grad and x.is_leaf)
    return [x for x, y in pairs if y.updates <= UPDATES_FOLLOWED and y.passes < _MOST_PASSES]


def _forget_if_cleared(weight: Any, account: Account) -> None:
    gradient = weight.grad
    for optimizer, (used, version) in list(account.used.items()):
        is_the_same = gradient is not None and used() is gradient
        # A write through `.data` leaves the version as it was.
        if is_the_same and version in (None, private.version_of(gradient)) and gradient.any():
            account.used[optimizer] = (used, None)
        else:
            del account.used[optimizer]


def _note_update(weight: Any, optimizer: int, stack: Stack) -> None:
    account = account_of(weight)
    _forget_if_cleared(weight, account)
    account.is_stale |= optimizer in account.used
    account.updated_at = stack
    account.gradient, account.made, account.sample = account.made, None, None
    account.updates += 1
    if weight.grad is not None and tensors.is_readable(weight.grad):
        account.used[optimizer] = (weakref.ref(weight.grad), private.version_of(weight.grad))


def _sample_of(tensor: Any) -> Any:
    return tensor.flatten()[:_SAMPLE].to("cpu", torch.float32, copy=True)


def _note_leaves(roots: Iterable[Any]) -> None:
    nodes = (each.grad_fn for each in roots if getattr(each, "grad_fn", None))
    graph = reachable(nodes, lambda node: (each for each, _ in node.next_functions if each))
    for leaf in (node.variable for node in graph if hasattr(node, "variable")):
        reached[id(leaf)] = leaf
        account_of(leaf)


def _before_backward(stack: Stack, roots: Any) -> None:
    reached.clear()
    if _followed(list(accounts)) or not accounts:
        _note_leaves(roots)
    for weight in _followed(list(accounts)):
        account = accounts[weight]
        if account.sample is not None and weight.grad is not None:
            before, gradient = account.sample
            if torch.cosine_similarity(before - _sample_of(weight), gradient, dim=0) > 0.9:
                _note_update(weight, _BY_HAND, stack)
        _forget_if_cleared(weight, account)


def _after_backward(stack: Stack, roots: Any) -> None:
    held = {id(x) for each in optimizers for x in weights_of(each)}
    weights = _followed(list(accounts))
    for weight, norm in zip(weights, gradient_norms(weights), strict=True):
        account = accounts[weight]
        if account.start is None and tensors.can_be_copied(weight):
            account.start = fingerprint(weight)
        account.made, account.cleared_at = norm, ()
        account.passes += norm is not None
        if norm and id(weight) not in held and tensors.is_readable(weight.grad):
            account.sample = _sample_of(weight), _sample_of(weight.grad)


@private.outside_graphs
def _after_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    with Internal():
        for group in optimizer.param_groups:
            weights = _followed(group["params"])
            stack = CallStack(sys._getframe()).stack() if weights else ()
            for weight, norm in zip(weights, gradient_norms(weights), strict=True):
                account = accounts[weight]
                account.was_cleared = bool(account.made) and not norm
                account.rate = None if group.get("lr") is None else float(group["lr"])
                account.made = norm or account.made  # the program may have averaged it since
                _note_update(weight, id(optimizer), stack)


def _note_optimizer(optimizer: Any) -> None:
    with Internal():
        optimizers[optimizer] = CallStack(sys._getframe()).stack()
        for weight in weights_of(optimizer):
            account_of(weight)


def _note_cleared(stack: Stack, owner: Any) -> None:
    is_a_module = isinstance(owner, torch.nn.Module)
    for weight in owner.parameters() if is_a_module else weights_of(owner):
        if (account := accounts.get(weight)) and account.made:
            account.cleared_at = stack


def _note_loaded(stack: Stack, module: Any) -> None:
    for weight in module.parameters():
        account_of(weight).is_loaded = True


def _note_loader(stack: Stack, loader: Any) -> None:
    collators.add(default_collate if loader.collate_fn is default_collate else None)


def _tap(
    undoing: ExitStack,
    place: tuple[Any, str],
    after: Callable[[Stack, Any], None],
    before: Callable[[Stack, Any], None] | None = None,
) -> None:
    """Each is given the caller's stack, and the call's first argument."""
    original = getattr(*place)

    @private.outside_graphs
    @wraps(original)
    def tapped(*args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        stack = CallStack(frame).stack()
        if before:
            with Internal():
                before(stack, args[0])
        result = call_from(frame, original, *args, **kwargs)
        with Internal():
            after(stack, args[0])
        return result

    patch(undoing, *place, tapped)


def _install(undoing: ExitStack) -> None:
    optimizer, module = torch.optim.Optimizer, torch.nn.Module
    undoing.callback(accounts.clear)
    undoing.callback(collators.clear)
    undoing.callback(census(optimizer, optimizer, "__init__").follow(_note_optimizer))
    optimizers.update(dict.fromkeys(optimizers, ()))  # these were made earlier, and not here
    undoing.enter_context(private.after_optimizer_step(_after_update))
    _tap(undoing, private.BACKWARD_ENGINE, _after_backward, _before_backward)
    _tap(undoing, (optimizer, "zero_grad"), _note_cleared)
    _tap(undoing, (module, "zero_grad"), _note_cleared)
    _tap(undoing, (module, "load_state_dict"), _note_loaded)
    _tap(undoing, (DataLoader, "__iter__"), _note_loader)


LEDGER = Installation(_install)
