"""What every adapter promises. Each kit runs the same small program on its own framework."""

import gc
import threading

import numpy as np
import pytest

import graphdbg
from graphdbg.store.history_file import read_history
from tests.backends.kits import KITS
from tests.support import console_on


@pytest.fixture(params=KITS)
def kit(request):
    return KITS[request.param]()


def latest(root):
    return graphdbg.open_dump(root).latest


def test_results_are_the_bare_ones(kit, tmp_path, usual_compiler):
    bare = kit.step(kit.target, [1, 2])
    for stand_in in (
        graphdbg.record(kit.target, tmp_path),
        graphdbg.wrap(kit.target, commands=["run", "run -f has_inf_or_nan -t 2"]),
        graphdbg.guard(kit.target),
    ):
        for _ in range(3):
            result = kit.step(stand_in, [1, 2])
            assert type(result) is type(bare) and np.asarray(result) == np.asarray(bare)


def test_intermediates_feeds_and_edges_are_in_the_dump(kit, tmp_path):
    kit.step(graphdbg.record(kit.target, tmp_path), [1, 2])
    run = latest(tmp_path)
    assert run.tensor(kit.log) == pytest.approx(np.log([2, 6]))
    (product,) = run.inputs_of(run.record(kit.log))
    assert run.value(product).tolist() == [2, 6]
    assert [value.tolist() for value in run.feeds.values()] == [[1, 2]]
    assert run.tensor(kit.weights).tolist() == [2, 3]


def test_a_node_leads_to_its_source_line(kit, tmp_path):
    kit.step(graphdbg.record(kit.target, tmp_path), [1, 2])
    run = latest(tmp_path)
    assert run.graph.source_line(run.node(kit.log).location).endswith("# the log")


def test_a_filter_stops_at_the_first_bad_run_and_writes_only_that(kit, tmp_path, capsys):
    commands = ["run -f has_inf_or_nan", f"pt {kit.log}"]
    stand_in = graphdbg.wrap(kit.target, dump_root=tmp_path, commands=commands)
    for second in (2, 1, -1, -2):
        kit.step(stand_in, [1, second])
    (run,) = graphdbg.open_dump(tmp_path).runs
    assert run.number == 3
    assert run.records[min(run.non_finite)] == run.record(kit.log)
    assert "1 nan of 2; first at [1]" in capsys.readouterr().out


def test_guard_stops_at_the_bad_run_and_names_the_origin(kit):
    stand_in = graphdbg.guard(kit.target)
    kit.step(stand_in, [1, 2])
    with pytest.raises(graphdbg.NumericsError, match="log of a negative number") as raised:
        kit.step(stand_in, [1, -2])
    assert (raised.value.details["run"], raised.value.details["origin"]["node"]) == (2, kit.log)


def test_every_inspection_command_works(kit, tmp_path):
    kit.step(graphdbg.record(kit.target, tmp_path), [1, -2])
    dump = graphdbg.open_dump(tmp_path)
    console = console_on(dump.latest, dump=dump)
    file = dump.latest.node(kit.log).location.file
    about_a_node = ["pt -s", "ni -a -d -t", "li -r -t", "lo -r", "why", "hist", "heat", "plot"]
    for typed in ["lt", "ri", "ls", f"ps {file}", "graph", "runs", "diff 1", "tags"] + [
        f"{command} {kit.log}" for command in about_a_node
    ]:
        page = console.execute(typed)
        assert not page.failed and page.text(), (typed, page.text())


def test_a_users_filter_sees_every_value_as_an_array(kit):
    seen = {}
    stand_in = graphdbg.wrap(kit.target, commands=["run -f mine -t 1"])
    stand_in.add_tensor_filter("mine", lambda datum, value: seen.update({datum.node_name: value}))
    kit.step(stand_in, [1, 2])
    assert kit.log in seen and all(type(value) is np.ndarray for value in seen.values())


def test_a_selection_keeps_only_what_matches(kit, tmp_path):
    kit.step(graphdbg.record(kit.target, tmp_path, op_type_filter="(?i)log$"), [1, 2])
    assert [record.node_name for record in latest(tmp_path).records] == [kit.log]


def test_an_error_opens_the_prompt_and_then_reaches_the_program(kit, tmp_path, capsys):
    with pytest.raises(Exception) as bare:
        kit.step(kit.target, [1, 2, 3])
    with pytest.raises(bare.type):
        kit.step(graphdbg.wrap(kit.target, dump_root=tmp_path, commands=["run"]), [1, 2, 3])
    run = latest(tmp_path)
    node = run.node(run.error.node)
    assert node.op_type.lower() == "mul" and run.tensor(node.inputs[0]).tolist() == [1, 2, 3]
    assert "# the product" in capsys.readouterr().out


def test_another_thread_opens_no_prompt_and_mixes_nothing_in(kit, tmp_path, capsys):
    stand_in = graphdbg.wrap(kit.target, dump_root=tmp_path, commands=["run"] * 9)
    kit.step(stand_in, [1, 1])
    results = []
    other = threading.Thread(target=lambda: results.append(kit.step(stand_in, [7, 7])))
    other.start()
    kit.step(stand_in, [2, 2])
    other.join()
    fed = [next(iter(run.feeds.values()))[0] for run in graphdbg.open_dump(tmp_path).runs]
    assert fed == [1, 2] and float(results[0]) == pytest.approx(np.log(14 * 21))
    assert capsys.readouterr().out.count("--- run-") == 3


@pytest.mark.parametrize("guarded", [False, True])
def test_results_and_watched_tensors_have_a_history(kit, tmp_path, guarded):
    options = {"dump_root": tmp_path, "watch": [f"{kit.log}$"]}
    if guarded:
        stand_in = graphdbg.guard(kit.target, **options)
    else:
        stand_in = graphdbg.wrap(kit.target, commands=["run -t 3"], **options)
    for value in (1, 2, 3):
        kit.step(stand_in, [value, 1])
    del stand_in
    gc.collect()
    series = {tag: sources[""].points for tag, sources in read_history(tmp_path, None).tags.items()}
    assert [point.spread.min for point in series.pop(f"{kit.log}:0")] == pytest.approx(
        np.log([2, 3, 3])
    )
    (results,) = series.values()
    assert [point.value for point in results] == pytest.approx(np.log([6, 12, 18]))


def test_inject_replays_the_run_with_a_tensor_replaced(kit, capsys):
    commands = ["run", f"inject {kit.weights} [2, -3]"]
    kit.step(graphdbg.wrap(kit.target, commands=commands), [1, -2])
    assert "Cured" in capsys.readouterr().out
