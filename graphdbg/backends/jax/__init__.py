"""The adapter for JAX: jitted and plain functions, and Keras on it."""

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
        try:
            from graphdbg.backends.jax.intercept.patches import find_runs

            return find_runs(observer)
        except (ImportError, AttributeError) as error:  # the program may not even use JAX
            version = sys.modules["jax"].__version__
            observer.say_once("jax", f"Nothing that runs on JAX {version} is checked: {error}.")
            return lambda: None

    def rank(self) -> tuple[int, int] | None:
        jax = sys.modules["jax"]
        if hasattr(jax, "distributed") and jax.distributed.is_initialized():
            return jax.process_index(), jax.process_count()
        return None


ADAPTER = JaxAdapter()
