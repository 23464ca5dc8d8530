"""What graphdbg knows of the libraries on top of JAX."""

from contextlib import ExitStack

from graphdbg.backends.jax import private
from graphdbg.backends.jax.integrations import flax, keras
from graphdbg.backends.shared.patches import Installation


def _patch(undoing: ExitStack) -> None:
    private.keep_lines_of_backward_rules(undoing)
    flax.scope_modules(undoing)
    keras.scope_shared_layers(undoing)


_patches = Installation(_patch)


def naming() -> ExitStack:
    """Around the tracing of a function. It changes only the names and lines of the equations."""
    block = ExitStack()
    block.callback(_patches.acquire())
    return block
