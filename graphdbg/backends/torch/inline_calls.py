"""What a step learns from the torch functions that are called outside any module."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from graphdbg.backends.shared.stacks import locals_of, owner_of
from graphdbg.backends.torch import private
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.integrations import trainers
from graphdbg.backends.torch.intercept.call_log.entries import Entry, External
from graphdbg.backends.torch.intercept.function_traits import Traits
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.backends.torch.step import Step
from graphdbg.model.graph import Owner


def before(
    step: Step,
    traits: Traits,
    entry: Entry,
    args: Any,
    written: Sequence[External],
    frame: FrameType,
) -> None:
    """Before a torch function that tests for NaNs, takes gradients or writes to old tensors."""
    if args and (traits.tests or traits.cleans):
        with step.internal():
            if entry.from_gradients:
                step.checker.note_tested_gradient(args[0], entry.stack)
            if traits.cleans and step.checker.is_in_trials:
                step.checker.note_tested(args[0], entry.stack, is_by_the_user=False)
            elif traits.tests:
                is_by_the_user = owner_of(frame.f_code.co_filename) is Owner.USER
                step.checker.note_tested(args[0], entry.stack, is_by_the_user)
    if written:
        step.before_write(written)
    elif traits.name == "zero" and entry.from_gradients:
        step.note_dropped_gradients()


def after_gradients(step: Step, traits: Traits, entry: Entry, args: Any, result: Any) -> None:
    """After a torch function that makes or takes them."""
    if entry.callee is torch.autograd.grad:
        with private.Quiet():
            _after_differentiation(step, entry, args, result)
    elif type(result) is torch.Tensor and result.numel() == 1:
        with private.Quiet():
            if result.is_floating_point() and result is not next(iter(args), None):
                step.checker.note_norm(traits.name, result, entry.stack)


def _after_differentiation(step: Step, entry: Entry, args: Any, gradients: Any) -> None:
    """Unless its graph is kept, `autograd.grad` ends a forward pass as `backward` does."""
    is_final = not (entry.kwargs.get("create_graph") or entry.kwargs.get("retain_graph"))
    found = tensors_in(gradients) if is_final else []
    step.checker.note_differentiated(tensors_in(args[0]), found, entry.stack)
    if is_final:
        step.record.log.finish_backward(entry)
        step.has_gradients_of_parameters |= any(
            isinstance(each, torch.nn.Parameter) for each in tensors_in(args[1])
        )


def after_gradients_in_a_transform(
    step: Step, outputs: Any, gradients: Any, frame: FrameType
) -> None:
    """Inside `internal`. They end a forward pass unless they are differentiated in turn."""
    losses, found = (
        [private.layers_of(x) for x in tensors_in(each)] for each in (outputs, gradients)
    )
    if not any(x.requires_grad for each in losses for x in each[1:]):
        plain = ([each[-1] for each in losses], [each[-1] for each in found])
        step.checker.note_differentiated(*plain, CallStack(frame))


def after_helpers_call(step: Step, entry: Entry, args: Any, result: Any, frame: FrameType) -> None:
    """Of a GradScaler, or of a trainer that logs a value."""
    if frame.f_code.co_filename.endswith(private.SCALER_FILES):
        for held in entry.held:
            held.is_scratch = True
        if isinstance(result, torch.Tensor) and result.requires_grad:
            with private.Quiet():
                step.checker.scaling.note_scale(args[1], id(locals_of(frame).get("self")))
            step.checker.scaling.note_scaled(result, args[0])
    elif not entry.environment.has_grad and trainers.is_logging(entry.callee, frame):
        with private.Quiet():  # an evaluation often returns nothing, and only logs its loss
            step.checker.note_unjudged(step.checker.results(args[0], entry.stack))
