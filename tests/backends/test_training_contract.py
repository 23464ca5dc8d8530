"""What the adapter of a framework that trains promises, beyond test_contract.py."""

import functools

import numpy as np
import pytest

import graphdbg
from tests.backends.kits import TRAINING_KITS

WAYS = {
    "guard": lambda target, root: graphdbg.guard(target, dump_root=root),
    "record": graphdbg.record,
    "guard over record": lambda target, root: graphdbg.guard(graphdbg.record(target, root)),
    **{
        typed: lambda target, root, typed=typed: graphdbg.wrap(target, commands=[typed] * 4)
        for typed in ("run", "run -t 4", "run -p", "run -f has_inf_or_nan -t 4")
    },
}


@pytest.fixture(params=TRAINING_KITS)
def make_kit(request):
    return TRAINING_KITS[request.param]


def trained(kit, target):
    losses = [np.asarray(kit.step(target, [1, k])).tobytes() for k in range(1, 5)]
    return losses, kit.read_weights().tobytes(), kit.count_effects()


@functools.cache
def trained_bare(make_kit):
    kit = make_kit()
    return trained(kit, kit.target)


def values_on_line(run, comment):
    """The vectors that the forward ops of one source line made, in order."""
    nodes = run.graph.nodes
    return [
        run.value(record)
        for record in run.records
        if record.shape == (2,)
        and not (record.missing or record.source or (node := nodes[record.node_name]).forward)
        and node.location
        and run.graph.source_line(node.location).endswith(comment)
    ]


@pytest.mark.usefixtures("usual_compiler")
@pytest.mark.parametrize("way", WAYS)
def test_training_is_unchanged_and_each_effect_happens_once(make_kit, way, tmp_path, capsys):
    expected = trained_bare(make_kit)
    kit = make_kit()
    assert trained(kit, WAYS[way](kit.target, tmp_path)) == expected and expected[2] == 4
    assert "The program goes on" not in capsys.readouterr().err


def test_a_run_holds_the_weights_before_and_after_its_update(make_kit, tmp_path):
    kit = make_kit()
    stand_in = graphdbg.record(kit.target, tmp_path)
    kit.step(stand_in, [1, 2])
    before = kit.read_weights()
    kit.step(stand_in, [1, 2])
    run = graphdbg.open_dump(tmp_path).latest
    update = run.writes[kit.weights][-1]
    assert run.tensor(kit.weights).tolist() == before.tolist() != kit.read_weights().tolist()
    assert run.value(update).tolist() == kit.read_weights().tolist()
    assert kit.weights in run.node(update.node_name).writes


def test_a_loop_gives_each_iteration_with_the_real_random_numbers(make_kit, tmp_path):
    kit = make_kit()
    loss = kit.step(graphdbg.record(kit.target, tmp_path), [1, 2])
    run = graphdbg.open_dump(tmp_path).latest
    first = np.float32([2, 6]) * values_on_line(run, "# the noise")[-1]
    halves = values_on_line(run, "# the half")
    assert np.allclose(halves, [first / 2, first / 4, first / 8])
    assert np.sqrt(halves[-1]).sum() == pytest.approx(float(loss))


@pytest.mark.parametrize("way", ["guard", "guard over record"])
def test_a_bad_gradient_is_blamed_on_its_forward_line_in_its_own_run(make_kit, way, tmp_path):
    bare = make_kit()
    loss = [bare.step(bare.target, x) for x in ([1, 2], [1, 0])][-1]
    kit = make_kit()
    stand_in = WAYS[way](kit.target, tmp_path)
    kit.step(stand_in, [1, 2])
    with pytest.raises(graphdbg.NumericsError, match=r"(?i)gradient of sqrt is singular") as raised:
        kit.step(stand_in, [1, 0])
    run = graphdbg.open_dump(raised.value.dump_path).latest
    origin = run.node(raised.value.details["origin"]["node"])
    assert run.graph.source_line(origin.location).endswith("# the root")
    assert (run.number, kit.count_effects()) == (2, 2)
    assert values_on_line(run, "# the root")[-1].sum() == pytest.approx(float(loss))


def test_a_filter_stops_at_a_fault_that_reaches_only_the_state(make_kit, tmp_path):
    kit = make_kit()
    commands = ["run -f harmful_inf_or_nan"]
    stand_in = graphdbg.wrap(kit.target, dump_root=tmp_path, commands=commands)
    for second in (1, 0, 1):
        kit.step(stand_in, [1, second])
    assert [run.number for run in graphdbg.open_dump(tmp_path).runs] == [2]


@pytest.mark.usefixtures("usual_compiler")
def test_a_replay_draws_the_same_numbers_and_leaves_no_trace(make_kit, capsys):
    expected = trained_bare(make_kit)
    kit = make_kit()
    commands = ["run -t 2", "inject x [1, 2]", "inject x [1, -1]", "run -t 2"]
    assert trained(kit, graphdbg.wrap(kit.target, commands=commands)) == expected
    output = capsys.readouterr().out
    assert "0 tensors changed" in output and "square root of a negative number" in output
