"""What graphdbg knows of the libraries that people train with. It imports none of them."""

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch

from graphdbg.backends.shared.keras import position_at as position_in_keras
from graphdbg.backends.shared.stacks import locals_of
from graphdbg.backends.torch import private
from graphdbg.backends.torch.integrations.keras import private as keras

STEP_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step")
"""Methods of a model that a program or trainer calls directly, each for one step."""
LOOP_METHODS = ("generate",)
"""Those that make many steps, perhaps on an inner model."""
_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_LIGHTNING_MODULES = tuple(f"{each}.core.module" for each in _LIGHTNINGS)
_TRAINER_MODULES = ("transformers.trainer", *(f"{each}.trainer.trainer" for each in _LIGHTNINGS))


class Position(NamedTuple):
    step: int | None = None
    """As the trainer's own logs number it."""
    micro_batches: int | None = None
    """In each step."""
    text: str = ""
    model: Any = None
    """The trainer's, if it may call only its parts."""


def _class(module: str, name: str) -> Any:
    return vars(sys.modules[module]).get(name, ()) if sys.modules.get(module) else ()


def position_at(frame: FrameType | None) -> Position:
    """Of the innermost trainer on the stack."""
    if keras.is_in_use() and (found := position_in_keras(frame, is_finished=False)).text:
        return Position(found.step, text=found.text)
    if not any(map(sys.modules.__contains__, _TRAINER_MODULES)):
        return Position()
    hugging_face, *lightnings = (_class(each, "Trainer") for each in _TRAINER_MODULES)
    while frame is not None:
        if frame.f_globals.get("__name__") in _TRAINER_MODULES and frame.f_code.co_varnames[:1] == (
            "self",
        ):
            trainer: Any = locals_of(frame).get("self")
            if isinstance(trainer, hugging_face) and trainer.is_in_train:
                # It counts finished steps, and logs each under the count that includes it.
                step = trainer.state.global_step + trainer.model.training
                usual = trainer.args.gradient_accumulation_steps
                return Position(
                    step, getattr(trainer, "current_gradient_accumulation_steps", usual)
                )
            if any(isinstance(trainer, each) for each in lightnings):
                step, parts = (
                    private.lightnings_logged_step(trainer),
                    trainer.accumulate_grad_batches,
                )
                return Position(step, parts, model=trainer.lightning_module)
        frame = frame.f_back
    return Position()


def is_data_parallel(module: Any) -> bool:
    return isinstance(module, torch.nn.parallel.DistributedDataParallel)


def is_driver(module: Any) -> bool:
    """Whether calling it does more than compute, so that only its parts can be replayed."""
    has_lightning = not sys.modules.keys().isdisjoint(_LIGHTNING_MODULES)
    is_lightnings = has_lightning and isinstance(
        module, tuple(_class(each, "LightningModule") for each in _LIGHTNING_MODULES)
    )
    return is_lightnings or is_data_parallel(module)


def is_logging(function: Any, frame: FrameType) -> bool:
    """Whether Lightning is copying a value that a step has logged."""
    is_copy = function is torch.Tensor.clone and frame.f_code.co_name == "__to_tensor"
    return is_copy and frame.f_globals.get("__name__") in _LIGHTNING_MODULES


def needs_other_processes(module: Any) -> bool:
    """Whether its forward pass cannot run on one rank alone."""
    sharded = (
        _class("torch.distributed.fsdp", "FSDPModule"),
        _class("torch.distributed.fsdp", "FullyShardedDataParallel"),
    )
    is_synchronized = isinstance(module, torch.nn.SyncBatchNorm) and module.training
    return is_synchronized or isinstance(module, sharded)
