"""What a call depends on besides its arguments: autograd's mode, autocast and random numbers."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from graphdbg.backends.torch import private

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_TORCH_STATE_BYTES, _NUMPY_STATE_BYTES, _PYTHON_STATE_BYTES = 6_000, 3_000, 25_000


GENERATOR_TYPES = frozenset(
    [torch.Generator, np.random.Generator, np.random.RandomState, random.Random]
)


def saved_state(generator: Any) -> Callable[[], None]:
    """Of one of `GENERATOR_TYPES`. Returns the function that puts it back."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(generator.set_state, generator.get_state())


def _state_of(generator: Any) -> bytes:
    """Not as a tensor: small tensors that outlive large ones break up the C library's heap."""
    return bytes(generator.get_state().numpy())


class RandomState:
    """Of every device's default generator. Reading them waits for no device."""

    __slots__ = ("_generators", "_others", "size")
    _latest_of_python: ClassVar[Any] = None

    def __init__(self, with_others: bool) -> None:
        """`with_others` takes in Python's and NumPy's, which a module may draw from too."""
        devices = (each for each in (torch.cuda, torch.xpu) if each.is_initialized())
        generators = [torch.default_generator, *(g for d in devices for g in d.default_generators)]
        self._generators = [(each, _state_of(each)) for each in generators]
        self._others = None
        self.size = _TORCH_STATE_BYTES
        if with_others:
            # Python's state is large and seldom changes, so the calls share it.
            if (state := random.getstate()) != RandomState._latest_of_python:
                RandomState._latest_of_python = state
                self.size += _PYTHON_STATE_BYTES
            self._others = (RandomState._latest_of_python, np.random.get_state(legacy=False))
            self.size += _NUMPY_STATE_BYTES

    def has_moved(self) -> bool:
        with private.Quiet():
            return any(_state_of(each) != state for each, state in self._generators)

    def restore(self) -> None:
        with private.Quiet():
            for generator, state in self._generators:
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        if self._others:
            random.setstate(self._others[0])
            np.random.set_state(self._others[1])


class Environment(NamedTuple):
    has_grad: bool
    is_inference: bool
    autocast: tuple[tuple[str, Any], ...]
    """The dtype for each kind of device on which it is on."""
    random: RandomState | None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The random state is not put back afterwards."""
        dtypes = dict(self.autocast)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            # The cache would outlive the replay, inside a block of the program's.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            for device in _AUTOCAST_DEVICES:
                stack.callback(
                    torch.set_autocast_enabled, device, torch.is_autocast_enabled(device)
                )
                stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                torch.set_autocast_enabled(device, device in dtypes)
                torch.set_autocast_dtype(
                    device, dtypes.get(device, torch.get_autocast_dtype(device))
                )
            if self.random:
                self.random.restore()
            yield


def environment(has_grad: bool, random_state: RandomState | None) -> Environment:
    autocast: tuple[tuple[str, Any], ...] = ()
    if private.any_autocast_enabled():
        casting = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        autocast = tuple((each, torch.get_autocast_dtype(each)) for each in casting)
    return Environment(has_grad, torch.is_inference_mode_enabled(), autocast, random_state)


def is_capturing() -> bool:
    """Whether kernels go into a CUDA graph, where a check must neither run nor wait."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class _EagerStance:
    """Makes compiled code run eagerly for as long as any thread needs to see its ops.

    Under a dispatch mode alone, a compiled function would stay eager for good, or raise.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undoing = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users and private.may_compile():
                self._undoing.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undoing.close()


EAGER = _EagerStance()
