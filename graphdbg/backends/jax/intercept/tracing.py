"""Patches that give better names and lines to the equations of a function as JAX traces it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from graphdbg.backends.jax import private
from graphdbg.backends.jax.integrations import flax, keras
from graphdbg.backends.shared.patches import Installation


def _patch(undoing: ExitStack) -> None:
    private.keep_lines_of_backward_rules(undoing)
    flax.scope_modules(undoing)
    keras.scope_shared_layers(undoing)


_patches = Installation(_patch)


@contextmanager
def naming() -> Iterator[None]:
    """Around the tracing of a function. It changes only the names and lines of the equations."""
    release = _patches.acquire()
    try:
        yield
    finally:
        release()
