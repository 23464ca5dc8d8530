"""The cost of a jitted training step, beside jax.debug_nans and checkify.

python benchmarks/jax_steps.py [--run-ahead] [MODEL...]

The loop waits for each step's loss, or with --run-ahead only at the end of a stretch.
"""

import contextlib
import io
import sys

import jax
from jax.experimental import checkify
from jax_models import MODELS, training
from timing import print_table, ratios

import graphdbg

STEPS = 32
"""In each timed stretch."""
RUNS_AHEAD = "--run-ahead" in sys.argv
WARM_UP = 200
"""Steps that are not timed. A guard waits for the checks of its first calls."""


def stretch_of(step, arguments, around=contextlib.nullcontext):
    state = list(arguments)

    def stretch(count=STEPS):
        for _ in range(count):
            *state[:2], loss = step(*state)
            if not RUNS_AHEAD:
                loss.block_until_ready()
        jax.block_until_ready(loss)

    with around():
        stretch(WARM_UP)
    stretch.around = around
    return stretch


def checkified(step):
    checked = jax.jit(checkify.checkify(step, errors=checkify.float_checks))

    def call(*arguments):
        error, results = checked(*arguments)
        error.throw()
        return results

    return call


def measure(name):
    step, arguments = training(name)
    jitted, donating = jax.jit(step), jax.jit(step, donate_argnums=(0, 1))
    filtered = graphdbg.wrap(jitted, commands=["run -f has_inf_or_nan"])
    variants = {
        "bare": stretch_of(jitted, arguments()),
        "`guard`": stretch_of(graphdbg.guard(jitted), arguments()),
        "`run -f has_inf_or_nan`": stretch_of(filtered, arguments()),
        "`jax.debug_nans`": stretch_of(jitted, arguments(), lambda: jax.debug_nans(True)),
        "`checkify`": stretch_of(checkified(step), arguments()),
    }
    bare, found = ratios(variants, rounds=15)
    variants = {
        "bare": stretch_of(donating, arguments()),
        "`guard`, with donation": stretch_of(graphdbg.guard(donating), arguments()),
    }
    found |= ratios(variants, rounds=15)[1]
    step, arguments = training(name, clips=True)
    clipping = jax.jit(step)
    variants = {
        "bare": stretch_of(clipping, arguments()),
        "`guard`, with clipping": stretch_of(graphdbg.guard(clipping), arguments()),
    }
    return bare / STEPS, found | ratios(variants, rounds=15)[1]


def main():
    with contextlib.redirect_stdout(io.StringIO()):
        columns = {name: measure(name) for name in [x for x in sys.argv if x in MODELS] or MODELS}
    print_table(columns)


if __name__ == "__main__":
    main()
