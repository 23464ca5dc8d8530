"""What the earlier steps of one target have shown."""

from dataclasses import dataclass, field
from weakref import WeakSet

from graphdbg.backends.torch.check.grad_norms import RecentNorms


@dataclass
class EarlierSteps:
    count: int = 0
    need_tracing: bool = False
    """A replay could not repeat them."""
    write_to_inputs: bool = False
    """A module wrote to a large argument or buffer, of which there was no copy."""
    bad_buffers: set[int] = field(default_factory=set)
    """The ids of those that were not finite before, such as masks."""
    infinite_weights: dict[int, int] = field(default_factory=dict)
    """By id, how many infinities an optimizer's tensor had before its first step."""
    skips: int = 0
    """How many updates in a row a GradScaler has left out."""
    skipped_batches: int = 0
    """How many in a row the program itself has left out, for a loss that was not finite."""
    norms: RecentNorms = field(default_factory=RecentNorms)
    deciding: WeakSet[object] = field(default_factory=WeakSet)
    """The modules whose results have held no float."""
    optimizers: WeakSet[object] = field(default_factory=WeakSet)
    trained: WeakSet[object] = field(default_factory=WeakSet)
    """The modules whose results have gone into a backward pass."""
