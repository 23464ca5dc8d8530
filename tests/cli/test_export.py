import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import zip_longest
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import graphdbg
from graphdbg.cli.main import main
from graphdbg.formats import protos
from graphdbg.formats.events.graphs import encode_graph
from graphdbg.formats.events.reader import LogFolder
from graphdbg.model.graph import Node
from graphdbg.store.writer import DumpWriter
from tests.support import run_of

FEEDS = [[1, 2, 4], [2, 4, 8], [-1, 1, 1]]


def record_logs(mini, root, feeds=FEEDS, **options):
    with mini.Graph().as_default():
        x = mini.placeholder(mini.float32, [None], name="x")
        with mini.name_scope("loss"):
            total = mini.reduce_sum(mini.log(x), name="total")
        with graphdbg.record(mini.Session(), root, **options) as sess:
            for feed in feeds:
                sess.run(total, {x: feed})


def exported(folder):
    assert main(["export", str(folder / "dump"), str(folder / "logs")]) == 0
    logs = LogFolder(folder / "logs")
    logs.refresh()
    return logs.history.tags


def steps(series):
    return [point.step for point in series.points]


@contextmanager
def tensorboard_on(folder):
    # An empty `notf` module is TensorBoard's own switch for not loading TensorFlow, which is slow.
    start = (
        "import sys, types, tensorboard.compat as compat;"
        "compat.notf = sys.modules['tensorboard.compat.notf'] = types.ModuleType('notf');"
        "from tensorboard.main import run_main; run_main()"
    )
    options = ["--logdir", folder, "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    command = [sys.executable, "-c", start, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[0] for row in server.stderr if (m := re.search(r"http://127\S+/", row)))
            direct = build_opener(ProxyHandler({}))

            def get(route, **query):
                with direct.open(
                    f"{url}data/plugin/{route}?{urlencode(query)}", timeout=60
                ) as reply:
                    return reply.read().decode()

            deadline = time.monotonic() + 60
            while not json.loads(get("graphs/info")):  # the graph is the last event
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield get
        finally:
            server.kill()


def test_the_real_tensorboard_serves_an_export(mini, tmp_path):
    record_logs(mini, tmp_path / "dump")
    exported(tmp_path)
    with tensorboard_on(tmp_path / "logs") as get:
        scalars = json.loads(get("scalars/scalars", run=".", tag="loss/total:0"))
        faults = json.loads(get("scalars/scalars", run=".", tag="loss/Log:0/non_finite"))
        histograms = json.loads(get("histograms/histograms", run=".", tag="x:0"))
        graph = get("graphs/graph", run=".")
    assert [step for _, step, _ in scalars] == [1, 2, 3]
    wanted = [np.log(8), np.log(64), np.nan]
    assert [float(value) for *_, value in scalars] == pytest.approx(wanted, nan_ok=True)
    assert [each[1:] for each in faults] == [[3, 1]]
    filled = [bucket for bucket in histograms[1][2] if bucket[2]]
    assert (filled[0][0], filled[-1][1], [count for *_, count in filled]) == (2, 8, [1, 1, 1])
    assert re.search(r'name: "loss/Log"\s+op: "Log"\s+input: "x"', graph)


LARGEST = np.finfo(np.float64).max
SCALARS = [1.5, 1e300, -1e300, LARGEST, 1e-300, 1e-42, 5e-324, 2**24 + 1, -(2**53) + 1, 2**63 - 1]
TENSORS = [
    [1.0, 2.0],
    [1e300, 3e300],
    [-LARGEST, 0, LARGEST],
    [1e-300, 3e-300],
    [1e300, 1e300],
    [1e300, np.nextafter(1e300, np.inf)],
    [2**40 + 1, 2**40 + 31],
]


@pytest.mark.filterwarnings("error:overflow")
def test_tensorboard_and_the_board_get_what_float32_cannot_hold(tmp_path, capsys):
    writer = DumpWriter(tmp_path / "dump")
    for number, (scalar, tensor) in enumerate(zip_longest(SCALARS, TENSORS), 1):
        writer.write(run_of({"s": scalar} | ({"t": tensor} if tensor else {}), number=number))
    tags = exported(tmp_path)
    assert "--load_fast false" in capsys.readouterr().out
    with tensorboard_on(tmp_path / "logs") as get:
        scalars = json.loads(get("scalars/scalars", run=".", tag="s:0"))
        histograms = json.loads(get("histograms/histograms", run=".", tag="t:0"))
    wanted = list(map(float, SCALARS))
    assert [value for *_, value in scalars] == wanted
    assert [point.value for point in tags["s:0"][""].points] == wanted
    for tensor, (*_, buckets), point in zip(
        TENSORS, histograms, tags["t:0"][""].points, strict=True
    ):
        wanted = min(tensor), max(tensor), len(tensor)
        assert (buckets[0][0], buckets[-1][1], sum(count for *_, count in buckets)) == wanted
        assert (point.spread.min, point.spread.max, sum(point.spread.counts)) == wanted
        assert min(tensor) <= point.value <= max(tensor) and np.isfinite(point.spread.std)
    steps = [f"hist t --step {k}" for k in range(1, len(TENSORS) + 1)]
    commands = [f"-c{each}" for each in ["plot s", "plot s -l", "hist t", *steps]]
    assert main(["board", str(tmp_path / "logs"), *commands]) == 0
    assert not re.search(r"\b(inf|nan)\b", capsys.readouterr().out)


def test_ordinary_values_keep_tensorboards_older_form(tmp_path, capsys):
    values = {
        "a": 0.1,
        "b": 7,
        "c": np.float32(3e38),
        "d": np.inf,
        "e": [1e-300, 0.1],
        "f": [0, 2**40 + 1],
    }
    DumpWriter(tmp_path / "dump").write(run_of(values))
    exported(tmp_path)
    assert "load_fast" not in capsys.readouterr().out
    tags = EventAccumulator(str(tmp_path / "logs")).Reload().Tags()
    assert (len(tags["scalars"]), len(tags["histograms"]), tags["tensors"]) == (4, 2, [])


def test_tensorboard_gets_the_history_between_dumped_runs(mini, tmp_path):
    record_logs(mini, tmp_path / "dump", [[k, 1] for k in range(1, 9)], every=3, watch="x")
    tags = exported(tmp_path)
    assert [point.spread.max for point in tags["x:0"][""].points] == list(range(1, 9))
    assert steps(tags["loss/total:0"][""]) == list(range(1, 9))
    dumped = [run.number for run in graphdbg.open_dump(tmp_path / "dump").runs]
    assert steps(tags["loss/Log:0"][""]) == dumped and len(dumped) < 4


def test_each_program_is_a_tensorboard_run(mini, tmp_path):
    record_logs(mini, tmp_path / "dump")
    record_logs(mini, tmp_path / "dump", [[1, 2], [3]])
    tags = exported(tmp_path)
    assert {k: steps(v) for k, v in tags["x:0"].items()} == {"": [1, 2, 3], "program_2": [1]}
    assert tags["x:0/scalar"]["program_2"].points[0][:2] == (2, 3)


def test_a_tensorflow_loop_gives_its_last_iteration(tf, tmp_path):
    result = tf.while_loop(lambda i: i < 5, lambda i: tf.add(i, 1.0, name="next"), [0.0])
    graphdbg.record(tf.Session(), tmp_path / "dump").run(result)
    assert exported(tmp_path)["while/next:0"][""].points[0][:2] == (1, 5)


def test_an_unreadable_run_is_left_out_of_tensorboard(mini, tmp_path, capsys):
    record_logs(mini, tmp_path / "dump")
    broken = graphdbg.open_dump(tmp_path / "dump").entries[1].path
    next(broken.glob("*.json")).write_text("{")
    assert steps(exported(tmp_path)["x:0"][""]) == [1, 3]
    assert broken.name in capsys.readouterr().err


def test_a_file_in_place_of_the_tensorboard_folder(mini, tmp_path, capsys):
    record_logs(mini, tmp_path / "dump")
    (tmp_path / "logs").touch()
    assert main(["export", str(tmp_path / "dump"), str(tmp_path / "logs")]) == 2
    assert "Cannot write to" in capsys.readouterr().err


def test_names_are_made_fit_for_tensorboard():
    nodes = [
        Node("/fc 1//onnx::Gemm", "Gemm", ("absent:1",)),
        Node("fc_1/onnx__Gemm", "Relu", ("/fc 1//onnx::Gemm:0",), ("/", "constructor")),
    ]
    drawn = protos.parse("GraphDef", encode_graph(nodes, {})).node
    assert {node.name: list(node.input) for node in drawn} == {
        "absent": [],
        "_": [],
        "constructor_": [],
        "fc_1/onnx__Gemm_1": ["absent:1"],
        "fc_1/onnx__Gemm": ["fc_1/onnx__Gemm_1", "^_", "^constructor_"],
    }
    assert drawn[3].attr["original_name"].s == b"/fc 1//onnx::Gemm"


def test_a_history_with_no_runs_reaches_tensorboard(mini, tmp_path):
    record_logs(mini, tmp_path / "dump")
    for entry in graphdbg.open_dump(tmp_path / "dump").entries:
        shutil.rmtree(entry.path)
    assert steps(exported(tmp_path)["loss/total:0"][""]) == [1, 2, 3]
