"""What a call depends on besides its arguments: autograd's mode, autocast and random numbers."""

import ctypes
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import default_generator, is_inference_mode_enabled

from graphdbg.backends.torch import private
from graphdbg.backends.torch.replay.trace.kernels import patch_addresses

_DEVICE_TYPE = private.accelerator().type
_TORCH_STATE_BYTES, _NUMPY_STATE_BYTES, _PYTHON_STATE_BYTES = 3_000, 3_000, 25_000
_MT19937_BYTES = 625 * 4
"""Its words, and the position among them."""


GENERATOR_TYPES = frozenset(
    [torch.Generator, np.random.Generator, np.random.RandomState, random.Random]
)


def saved_state(generator: Any) -> Callable[[], None]:
    """Of one of `GENERATOR_TYPES`, or of its module. Returns the function that puts it back."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if generator is random or isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(private.set_state, generator, generator.get_state())


@cache
def _memory_of(size: int) -> Callable[[int], Any]:
    """It takes an address."""
    return (ctypes.c_char * size).from_address


def _state_of(generator: Any) -> bytes:
    """Not as a tensor: small tensors that outlive large ones break up the C library's heap."""
    state = generator.get_state()
    return _memory_of(state.nbytes)(state.data_ptr()).raw  # type: ignore[no-any-return]


def _generators_of(device_type: str) -> Any:
    module = torch.get_device_module(device_type)
    if hasattr(module, "default_generators") or not hasattr(module, "get_rng_state"):
        return getattr(module, "default_generators", ())  # there are none before its first use
    return (SimpleNamespace(get_state=module.get_rng_state, set_state=module.set_rng_state),)


class _Others:
    """The states of Python's and NumPy's generators, which calls share until one changes.

    Asking for them takes as long as running a small model, so their memory is compared first.
    """

    def __init__(self) -> None:
        self.python: Any = None
        self.numpy: Any = None
        self._python_bytes = self._numpy_bytes = b""
        # The C class comes just before `object`, and its fields follow those of `object`.
        generator, header = random.getstate.__self__, object.__basicsize__  # type: ignore[attr-defined]
        size = type(generator).__mro__[-2].__basicsize__ - header
        self._python_memory = _memory_of(size)(id(generator) + header)
        self._bits: Any = None
        self._numpy_memory: Any = None

    def refresh(self) -> int:
        """Returns the bytes that are new."""
        size, bits = 0, np.random.get_bit_generator()  # type: ignore[attr-defined]
        if (raw := self._python_memory.raw) != self._python_bytes:
            self.python, self._python_bytes, size = random.getstate(), raw, _PYTHON_STATE_BYTES
        if bits is not self._bits:
            self._bits, self._numpy_memory = bits, None
            if type(bits) is np.random.MT19937:
                self._numpy_memory = _memory_of(_MT19937_BYTES)(bits.ctypes.state_address)
        raw = b"" if self._numpy_memory is None else self._numpy_memory.raw
        if not raw or raw != self._numpy_bytes:
            self.numpy, self._numpy_bytes = np.random.get_state(legacy=False), raw
            size += _NUMPY_STATE_BYTES
        return size


_others = _Others()


class RandomState:
    """Of every device's default generator. Reading them waits for no device."""

    __slots__ = ("_cpu", "_devices", "_others", "size")

    def __init__(self, with_others: bool) -> None:
        """`with_others` takes in Python's and NumPy's, which a module may draw from too."""
        self._cpu = default_generator.clone_state()
        self._devices: Sequence[tuple[Any, bytes]] = ()
        if _DEVICE_TYPE != "cpu":
            self._devices = [(each, _state_of(each)) for each in _generators_of(_DEVICE_TYPE)]
        self.size = _TORCH_STATE_BYTES + (_others.refresh() if with_others else 0)
        self._others = (_others.python, _others.numpy) if with_others else None

    def _states(self) -> list[tuple[Any, bytes]]:
        return [(default_generator, _state_of(self._cpu)), *self._devices]

    def has_moved(self) -> bool:
        with private.Quiet():
            return any(_state_of(each) != state for each, state in self._states())

    def restore(self) -> None:
        with private.Quiet():
            for generator, state in self._states():
                private.set_state(generator, torch.frombuffer(bytearray(state), dtype=torch.uint8))
        if self._others:
            random.setstate(self._others[0])
            np.random.set_state(self._others[1])


@dataclass(slots=True)
class Environment:
    has_grad: bool
    is_inference: bool
    autocast: tuple[tuple[str, Any], ...]
    """The dtype for each kind of device on which it is on."""
    random: RandomState | None
    size: int = 0
    """Roughly, in bytes."""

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
            for device in {"cpu", _DEVICE_TYPE}:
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


_PLAIN = {each: Environment(each, False, (), None) for each in (False, True)}


def environment(has_grad: bool, random_state: RandomState | None) -> Environment:
    is_inference, is_casting = is_inference_mode_enabled(), private.any_autocast_enabled()
    if _DEVICE_TYPE != "cpu":  # MPS, for one, is not among "any"
        is_casting = is_casting or torch.is_autocast_enabled(_DEVICE_TYPE)
    if not (is_inference or is_casting or random_state):
        return _PLAIN[has_grad]
    around = Environment(has_grad, is_inference, (), random_state)
    if random_state:
        around.size = random_state.size
    if is_casting:
        casting = filter(torch.is_autocast_enabled, {"cpu", _DEVICE_TYPE})
        around.autocast = tuple((each, torch.get_autocast_dtype(each)) for each in casting)
    return around


class _EagerStance:
    """While any thread needs to see each op, runs compiled code eagerly and hears of kernels.

    Under a dispatch mode alone, a compiled function would stay eager for good, or raise.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # on Python 3.14 a Ctrl-C can leave it held
        self._users = 0
        self._undoing = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                patch_addresses(self._undoing)
            if not self._users and private.may_compile():
                self._undoing.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undoing.close()


EAGER = _EagerStance()
