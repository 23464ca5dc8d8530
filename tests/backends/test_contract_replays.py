"""What a replay keeps, says and leaves behind, on every way of running."""

import random

import numpy as np
import pytest

import graphdbg
from graphdbg.backends.rules import budget
from tests.backends.ways import ALL, SCALE, TRAINING, WITH_OPTIMIZER_LIBRARIES, on, origin_of

SIZE = 4096
BYTES = 4 * SIZE


@on([each for each in ALL if each != "mini"])  # whose engine holds every value anyway
def test_past_its_budget_a_replay_keeps_what_explains_the_fault(way, monkeypatch):
    monkeypatch.setattr(budget, "BYTES_AT_A_FAULT", 8 * BYTES)
    monkeypatch.setattr(budget, "RECENT_BYTES", 4 * BYTES)

    def program(ops, x, weights):
        x = x * weights
        for depth in range(80):
            x = ops.log(x) if depth == 40 else ops.tanh(x)
        return ops.sum(x)

    with pytest.raises(graphdbg.NumericsError, match="log of a negative number") as raised:
        way.inference(program, np.ones(SIZE)).guarded()(-np.ones(SIZE))
    run = graphdbg.open_dump(raised.value.dump_path).latest
    # PyTorch saves each result for the gradient through a view of its own.
    large = [x for x in run.records if x.size == SIZE and "detach" not in x.node_name]
    dropped = [each for each in large if each.missing]
    assert origin_of(raised.value) == "log" and len(large) - len(dropped) < 36 < len(dropped)
    assert all(each.order in run.summaries for each in dropped)
    assert sum(each.order in run.non_finite for each in large) == 40


@on(["tensorflow", "tf.function", "torch", "jax", "onnx"])  # the others show the real values
def test_a_replay_that_does_not_show_the_fault_blames_no_op(way, usual_compiler):
    with pytest.raises(graphdbg.NumericsError) as raised:
        way.unrepeatable().guarded()([0, 0])
    run = graphdbg.open_dump(raised.value.dump_path).latest
    (name,) = run.unreproduced
    assert not np.isfinite(run.tensor(name)).all()
    bad = [run.records[order].tensor_name for order in run.non_finite]
    # A tf.function's result is a node of its own, which only names its one input.
    naming = [x for x in run.fetches if run.node(x).inputs == (name,) and x == "result:0"]
    assert bad == [name, *naming]
    assert "The replay does not show the real run's fault in" in " ".join(run.notes)


@on(ALL)
def test_results_and_random_numbers_are_the_bare_ones_also_after_a_replay(way, capsys):
    def results(prepare):
        random.seed(0), np.random.seed(0)
        job = prepare(way.inference(lambda ops, x, weights: ops.log(x * weights) + ops.noise()))
        made = [way.to_array(job(x)).tobytes() for x in ([1, 2], [1, -2], [1, 2], [1, 0], [1, 2])]
        return made, random.random(), np.random.random()

    assert results(lambda job: job.guarded(on_fault="warn")) == results(lambda job: job)
    assert "log of a negative number" in capsys.readouterr().err


def run_of_a_step(way, policy, root):
    """The third step's, with its loss."""
    job = way.training(lambda ops, x, weights: ops.sum(ops.sqrt(x * weights)), policy)
    recorded = job.under(graphdbg.record, dump_root=root)
    loss = [recorded([1, k]) for k in (2, 3, 4)][-1]
    return graphdbg.open_dump(root).latest, float(loss)


@on(TRAINING)
def test_a_step_reports_its_loss_and_its_batch(way, tmp_path):
    run, loss = run_of_a_step(way, "plain", tmp_path)
    assert run.loss and run.tensor(run.loss) == pytest.approx(loss)
    assert [run.tensor(name).tolist() for name in run.batch] == [[1, 4]]
    assert run.loss_scale in (1, None)


@on(WITH_OPTIMIZER_LIBRARIES)
def test_a_scaled_step_reports_its_scale_and_the_loss_without_it(way, tmp_path):
    run, loss = run_of_a_step(way, "scale", tmp_path)
    assert run.loss_scale == SCALE and run.tensor(run.loss) == pytest.approx(loss)


@on(["tensorflow", "jax", "plain jax"])  # elsewhere a trainer counts the steps
def test_a_step_reports_the_programs_own_count(way, tmp_path):
    assert run_of_a_step(way, "plain", tmp_path)[0].step == 3
