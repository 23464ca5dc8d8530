"""The adapter for JAX: jitted and plain functions, and Keras on it.

A jitted call is always made by the program's own executable, since any change to a compiled
function can change its rounding. Its jaxpr comes from JAX's own cache, and `graph/` turns that
into instructions, with calls inlined and `shard_map` spelt out for each shard.

All else works from those instructions. `replay/` runs them one by one. `check/` compiles the
slices of them that a check needs. `program.py` holds
what is worked out once for each signature.

With no target, `intercept/` diverts each of the program's jitted functions in place, since most
of them exist before the watching begins. A plain function runs under a JAX trace that makes no
tracers and logs each primitive as an equation, so that the same replay serves it.

A call is read once its function's next call has been dispatched, so that the device never idles.
A replay is always held against real results. So if the next call donates them and keeps no copy, or
there is no room for both calls, it is read just before. `processes.py` serves a job of several.
"""

import sys
from collections.abc import Callable
from typing import Any

from graphdbg.backends.jax.ops import TRANSLATION
from graphdbg.backends.protocol import Adapter, Observer


class JaxAdapter(Adapter):
    title = "JAX"
    module = "jax"
    packages = frozenset(["jax", "jaxlib", "keras"])
    companions = frozenset(["equinox", "flax", "haiku", "optax"])
    targets = "a jitted or plain JAX function"
    translation = TRANSLATION
    claim_on_functions = 1  # other frameworks import JAX if it is installed

    def claims(self, target: object) -> bool:
        from graphdbg.backends.jax.intercept.stand_ins import is_a_target

        return is_a_target(target)

    def stand_in(self, target: Any, observer: Observer) -> Any:
        from graphdbg.backends.jax.intercept.stand_ins import stand_in_for

        return stand_in_for(target, observer)

    def attach(self, observer: Observer) -> Callable[[], None]:
        from graphdbg.backends.jax.intercept.patches import find_runs

        return find_runs(observer)

    def rank(self) -> tuple[int, int] | None:
        jax = sys.modules["jax"]
        if hasattr(jax, "distributed") and jax.distributed.is_initialized():
            return jax.process_index(), jax.process_count()
        return None


ADAPTER = JaxAdapter()
