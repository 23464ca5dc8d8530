"""How long the full-screen UI takes to show a huge page, and to answer a key.

python benchmarks/screen.py
"""

import os
import tempfile
import time

import numpy as np
from large_runs import chain_run
from urwid import testing

import graphdbg
from graphdbg.commands.registry import console_for
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.run_source import DumpFolder
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.store.writer import DumpWriter
from graphdbg.ui.command_history import CommandHistory
from graphdbg.ui.screen.window import Window

SIZE = (160, 50)
KEYS = [
    "page down",
    "end",
    "page up",
    "home",
    "tab",
    "down",
    "down",
    "ctrl n",
    "esc",
    "x",
    "ctrl u",
]


def measure(dump, typed):
    def timed(*keys):
        started = time.perf_counter()
        testing.press(window, SIZE, *keys)
        testing.render_text(window, SIZE, focus=True)
        return time.perf_counter() - started

    context = Context(Stop(Reason.DUMP, dump.latest), DumpFolder(dump))
    started = time.perf_counter()
    window = Window(console_for(context), CommandHistory(), SIZE, print, print)
    first = time.perf_counter() - started + timed(*typed, "enter")
    return first, max(timed(key) for key in KEYS)


def main():
    values = np.random.default_rng(0).normal(size=(10_000, 1000)).astype(np.float32)
    values[-1, -1] = np.nan
    cases = {
        "`pt -a`, 10,000,000 elements": (chain_run(2, values), "pt layer_0/op_1 -a"),
        "`lt`, 100,000 tensors": (chain_run(100_000), "lt"),
    }
    print("| | first screen | slowest key |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        for name, (run, typed) in cases.items():
            first, key = measure(graphdbg.open_dump(DumpWriter(folder).write(run)), typed)
            print(f"| {name} | {first * 1e3:.0f} ms | {key * 1e3:.0f} ms |")


if __name__ == "__main__":
    main()
