"""The cost of a jitted training step, beside jax.debug_nans and checkify.

python benchmarks/jax_steps.py [--run-ahead] [--rounds N] [--models MODEL...] [--rows ROW...]

The loop waits for each step's loss, or with --run-ahead only at the end of a stretch. The model
`large` is left out on a CPU unless it is named.
"""

import argparse
import contextlib
import io
import time

import jax
from jax.experimental import checkify
from jax_models import MODELS, training
from timing import print_table, ratios

import graphdbg

STEPS = 64
"""In each timed stretch. A guard copies donated arrays once in as many."""
WARM_UP_SECONDS = 1.5
"""Not timed, nor is the compiling. A guard waits for its first checks, for 0.1 s in all."""


def stretch_of(step, arguments, runs_ahead, around=contextlib.nullcontext):
    state = list(arguments)

    def stretch(count=STEPS):
        for _ in range(count):
            *state[:2], loss = step(*state)
            if not runs_ahead:
                loss.block_until_ready()
        jax.block_until_ready((state, loss))

    with around():
        stretch(3)
        end = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < end:
            stretch(8)
    stretch.around = around
    return stretch


def checkified(step):
    checked = jax.jit(checkify.checkify(step, errors=checkify.float_checks))

    def call(*arguments):
        error, results = checked(*arguments)
        error.throw()
        return results

    return call


def filtered(step):
    return graphdbg.wrap(step, commands=["run -f has_inf_or_nan"])


ROWS = {
    "guard": ("`guard`", graphdbg.guard),
    "clipping": ("`guard`, with clipping", graphdbg.guard),
    "donation": ("`guard`, with donation", graphdbg.guard),
    "filter": ("`run -f has_inf_or_nan`", filtered),
    "debug_nans": ("`jax.debug_nans`", lambda step: step),
    "checkify": ("`checkify`", checkified),
}


def measure(model, row, options):
    """The bare step's time, and the row's ratio to it."""
    step, arguments = training(model, clips=row == "clipping")
    jitted = jax.jit(step, donate_argnums=(0, 1) if row == "donation" else ())
    title, watched = ROWS[row]
    around = (lambda: jax.debug_nans(True)) if row == "debug_nans" else contextlib.nullcontext
    variants = {
        "bare": stretch_of(jitted, arguments(), options.run_ahead),
        title: stretch_of(watched(jitted), arguments(), options.run_ahead, around),
    }
    bare, found = ratios(variants, options.rounds)
    return bare / STEPS, found[title]


def main():
    device = jax.devices()[0]
    models = [each for each in MODELS if each != "large" or device.platform != "cpu"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--run-ahead", action="store_true")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=models)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    options, columns, added = parser.parse_args(), {}, []
    for model in options.models:
        with contextlib.redirect_stdout(io.StringIO()):
            found = {ROWS[row][0]: measure(model, row, options) for row in options.rows}
        first_bare = next(iter(found.values()))[0]
        columns[model] = first_bare, {title: ratio for title, (_, ratio) in found.items()}
        added += [(model, title, bare, bare * (x - 1)) for title, (bare, x) in found.items()]
    print(f"JAX {jax.__version__} on {device.device_kind}")
    print_table(columns)
    for model, title, bare, seconds in added:
        print(f"{model}, {title}: {seconds * 1e3:.2f} ms added to {bare * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
