"""The cost of a training step under graphdbg, beside the bare session and tfdbg.

python benchmarks/tensorflow_steps.py [MODEL...] [--no-peers] [--record]
"""

import contextlib
import io
import shutil
import sys
import tempfile
from pathlib import Path

import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tfdbg
from tensorflow_models import MODELS, build
from timing import print_table, ratios, recording_ratios

import graphdbg
from graphdbg.model.ordering import reachable


def tfdbg_filter_step(session, fetches, feeds, folder):
    """What tfdbg's `run -f` does for each run: dump, load, filter, delete."""
    options = tf.RunOptions()
    tfdbg.watch_graph(
        options, session.graph, debug_urls=f"file://{folder}", reset_disk_byte_usage=True
    )

    def step():
        session.run(fetches, feeds, options=options)
        assert not tfdbg.DebugDumpDir(str(folder), validate=False).find(tfdbg.has_inf_or_nan)
        shutil.rmtree(folder)

    return step


def check_numerics_on_what_runs(train):
    ops = reachable([train], lambda op: [tensor.op for tensor in op.inputs] + op.control_inputs)
    used = {tensor for op in ops for tensor in op.inputs if tensor.dtype.is_floating}
    return tf.group([tf.check_numerics(tensor, tensor.name) for tensor in used])


def ten_tensors(loss):
    """The first six weights and biases, three activations, and the loss."""
    activations = [op for op in loss.graph.get_operations() if op.type == "AddV2"][:3]
    chosen = [variable.op for variable in tf.trainable_variables()[:6]] + activations + [loss.op]
    return [f"{op.name}$" for op in chosen]


def measure(name, folder, peers, is_recording):
    loss, train, feeds = build(name)
    fetches = [loss, train]
    session = tf.Session()
    session.run(tf.global_variables_initializer())

    def stepping(target):
        return lambda: target.run(fetches, feeds)

    if is_recording:
        recorder = graphdbg.record(session, folder / "record")
        return recording_ratios(stepping(session), stepping(recorder), folder / "record")
    variants = {
        "bare": stepping(session),
        "a skipped run": stepping(graphdbg.wrap(session, commands=["run -t 1000000000"])),
        "`run -f has_inf_or_nan`": stepping(
            graphdbg.wrap(session, commands=["r -f has_inf_or_nan"])
        ),
        "`guard`": stepping(graphdbg.guard(session)),
        "`watch` on ten tensors": stepping(
            graphdbg.wrap(session, commands=["run -t 1000000000"], watch=ten_tensors(loss))
        ),
    }
    if peers:
        checks = check_numerics_on_what_runs(train)
        variants["`check_numerics` on each tensor"] = lambda: session.run([*fetches, checks], feeds)
        variants["tfdbg's `run -f`"] = tfdbg_filter_step(session, fetches, feeds, folder / "tfdbg")
    return ratios(variants, rounds=25 if peers else 61)


def main():
    columns = {}
    for name in [each for each in sys.argv[1:] if each in MODELS] or MODELS:
        with (
            tf.Graph().as_default(),
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stdout(io.StringIO()),
        ):
            peers = "--no-peers" not in sys.argv and "lstm" not in name
            columns[name] = measure(name, Path(folder), peers, "--record" in sys.argv)
    print_table(columns)


if __name__ == "__main__":
    main()
