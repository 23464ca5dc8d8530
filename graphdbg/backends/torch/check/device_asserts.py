"""What can be said once a kernel's failed assertion has made its device unusable."""

from collections.abc import Iterable, Iterator

from graphdbg.backends.shared.stacks import source_of
from graphdbg.backends.torch.intercept.call_log.entries import Entry
from graphdbg.backends.torch.intercept.function_traits import traits_of
from graphdbg.model.graph import user_frame

_CAUSES = {
    "a NaN, or a chance outside 0 to 1": ("binary_cross_entropy", "BCELoss"),
    "a label that is negative, or not below the number of classes": (
        "cross_entropy", "nll_loss", "one_hot", "CrossEntropyLoss", "NLLLoss",
    ),
    "a token or a position beyond the table": ("embedding", "Embedding", "EmbeddingBag"),
    "a NaN, an infinity or a negative chance": ("multinomial", "bernoulli", "sample"),
    "an index out of range": (
        "gather", "scatter", "scatter_add", "index_select", "index_add", "getitem", "setitem",
    ),
}  # fmt: skip
_CAUSE_OF = {name: cause for cause, names in _CAUSES.items() for name in names}
_MOST_LISTED = 8


def advice_after_an_assert(entries: Iterable[Entry]) -> str:
    found = list(dict.fromkeys(line for each in entries for line in _lines_about(each)))
    listed = ["These calls of the step can assert:", *found[-_MOST_LISTED:]] if found else []
    return "\n".join([
        "A kernel's check of its inputs failed, and the device can now replay nothing.",
        *listed,
        "Run the step on the CPU, where each op checks its inputs first, and the guard will name "
        "the line that made them. CUDA_LAUNCH_BLOCKING=1 only shows which op it is.",
    ])  # fmt: skip


def _lines_about(entry: Entry) -> Iterator[str]:
    if entry.snapshot:
        names = sorted(kind.__name__ for kind in entry.snapshot.kinds)
    elif callable(entry.callee):
        name = traits_of(entry.callee).name
        is_by_numbers = name.endswith("item") and len(entry.sources) + len(entry.held) < 2
        names = [] if is_by_numbers else [name]
    else:
        return
    frame = user_frame(entry.stack.stack())
    for name in filter(_CAUSE_OF.__contains__, names if frame else ()):
        assert frame
        code = "".join(source_of(frame.file)[frame.line - 1 : frame.line]).strip()
        yield f"  {name}, at {_CAUSE_OF[name]}\n    {frame.file}:{frame.line}   {code}"
