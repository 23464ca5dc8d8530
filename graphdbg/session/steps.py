"""`steps`, for a PyTorch training loop that has no step function."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from graphdbg.analysis.filters import TensorFilter
from graphdbg.backends.protocol import Observer
from graphdbg.model.errors import describe
from graphdbg.session.debugger import Debugger
from graphdbg.session.guard import Guard
from graphdbg.session.options import Folder, Options
from graphdbg.session.prompting import Prompt
from graphdbg.store.capping import DEFAULT_MAX_BYTES
from graphdbg.ui.terminal import notify

Batch = TypeVar("Batch")

_observers: dict[object, Observer] = {}


class Steps(Generic[Batch]):
    """Not its own iterator, so that the loop holds the only one, and drops it on leaving."""

    def __init__(self, batches: Iterable[Batch], observer: Observer) -> None:
        self._batches, self._observer = batches, observer

    def __iter__(self) -> Iterator[Batch]:
        from graphdbg.backends.torch.intercept.stand_ins import observed_iterations

        return observed_iterations(self._batches, self._observer, _report)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def add_tensor_filter(self, filter_name: str, tensor_filter: TensorFilter) -> None:
        self._observer.add_tensor_filter(filter_name, tensor_filter)


def _report(error: BaseException) -> None:
    if isinstance(error, Exception):
        notify(f"In the step that left the loop:\n{describe(error)}")


def steps(
    batches: Iterable[Batch],
    *,
    guard: bool = False,
    dump_root: Folder | None = None,
    ignore: Iterable[str] = (),
    watch: Iterable[str] = (),
    max_bytes: int = DEFAULT_MAX_BYTES,
    ui: str = "auto",
    commands: Iterable[str] | None = None,
    trace: bool = False,
    on_fault: str = "raise",
    spikes: bool = False,
) -> Steps[Batch]:
    """`for batch in graphdbg.steps(loader):` makes each iteration one run, as under `wrap`.

    With `guard`, it raises NumericsError in place of stopping. Calls from one line with the same
    options share their debugger, so that `run -f` goes on from one epoch to the next.
    """
    if "torch" not in sys.modules:
        raise TypeError("graphdbg.steps watches PyTorch ops. For a session, use graphdbg.wrap.")
    iter_of = getattr(type(batches), "__iter__", None) or getattr(
        type(batches), "__getitem__", None
    )
    if iter_of is None:
        raise TypeError(
            f"graphdbg.steps needs something to loop over, not {type(batches).__name__}."
        )
    loop = sys._getframe(1)
    key = (
        loop.f_code,
        loop.f_lineno,
        repr((guard, dump_root, ignore, watch, max_bytes, ui, commands, trace, on_fault, spikes)),
    )
    if key not in _observers:
        options = Options(dump_root, watch, max_bytes)
        if guard or spikes or on_fault != "raise":
            prompt = None if commands is None else Prompt(ui, commands)
            _observers[key] = Guard(options, ignore, prompt, trace, on_fault, spikes)
        else:
            _observers[key] = Debugger(options, Prompt(ui, commands))
    return Steps(batches, _observers[key])
