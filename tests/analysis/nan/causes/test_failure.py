"""An error keeps its type, and gains the report as a note."""

import json
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import graphdbg
from graphdbg.cli.main import main
from tests.analysis.nan.support import INF, RootThen, code, tensors
from tests.backends.onnx.models import INT, node, session
from tests.support import run_python, started


def note_of(kind, call):
    with pytest.raises(kind) as caught:
        call()
    assert not isinstance(caught.value, graphdbg.NumericsError)
    return "\n".join(x for x in getattr(caught.value, "__notes__", ()) if x.startswith("graphdbg"))


def why(root, capsys):
    capsys.readouterr()
    assert main(["why", str(root), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def asserts(y):
    assert not y.isnan().any(), "bad"


def asserts_a_number(y):
    total = y.sum().item()
    if total != total:
        raise RuntimeError(f"stopping at {torch.tensor(3).item()}")


def asserts_in_numpy(y):
    assert np.isfinite(y.detach().numpy()).all()


REFUSALS = [
    (RuntimeError, lambda y: y.softmax(0).multinomial(1)),
    (ValueError, lambda y: torch.distributions.Normal(y, 1, validate_args=True)),
    (ValueError, lambda y: torch.distributions.Categorical(logits=y, validate_args=True)),
    (RuntimeError, lambda y: functional.binary_cross_entropy(y.sigmoid(), torch.ones(2))),
    (torch.linalg.LinAlgError, lambda y: torch.linalg.cholesky(y.diag())),
    (torch.linalg.LinAlgError, lambda y: torch.linalg.svd(y.expand(2, 2))),
    (AssertionError, asserts),
    (RuntimeError, asserts_a_number),
    (AssertionError, asserts_in_numpy),
    (ValueError, lambda y: int(y.sum().item())),
]


@pytest.mark.parametrize("form", ["function", "traced", "module", "block"])
@pytest.mark.parametrize(("kind", "refuse"), REFUSALS)
def test_an_error_that_a_nan_caused(kind, refuse, form, tmp_path, capsys):
    x, model = torch.tensor([1.0, -1]), RootThen(refuse)

    def in_a_block():
        with graphdbg.guard(dump_root=tmp_path):
            refuse(RootThen(lambda y: y)(x))

    target = model if form == "module" else lambda x: model.forward(x)
    call = lambda: graphdbg.guard(target, dump_root=tmp_path, trace=form == "traced")(x)  # noqa: E731
    note = note_of(kind, in_a_block if form == "block" else call)
    assert "square root of a negative number" in note and "graphdbg open" in note
    answer = why(tmp_path, capsys)
    assert code(answer["origin"]).startswith("y =") and kind.__name__ in answer["error"]["type"]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda: torch.linalg.cholesky(torch.tensor([[1.0, 2], [2, 1]])), "eigenvalue is -1"),
        (lambda: torch.linalg.inv(torch.ones(2, 2)), "the matrix is singular"),
        (
            lambda: functional.cross_entropy(*tensors([[1.0, 2], [3, 4]], [-100, 2])),
            "the label 2 is out of range: there are 2 classes",
        ),
        (lambda: nn.Embedding(3, 2)(torch.tensor([1, 7])), "the index 7 is out of range"),
        (
            lambda: (torch.tensor([200.0, 0]).softmax(0) * torch.tensor([0, 1])).multinomial(1),
            "mul:0 is 0",
        ),
        (
            lambda: torch.distributions.Normal(0, functional.softplus(-200 * torch.ones(1)), True),
            "softplus:0 is 0 where it must be positive",
        ),
    ],
)
def test_an_error_that_finite_values_caused(step, words, tmp_path, capsys):
    assert words in note_of(Exception, graphdbg.guard(step, dump_root=tmp_path))
    answer = why(tmp_path, capsys)
    assert words in answer["cause"] and answer["origin"]["file"] == __file__


def unrelated(x):
    y = x.sqrt()
    if y.isnan().any():
        y = y.nan_to_num()
    raise KeyError("x")


@pytest.mark.parametrize(
    "step", [unrelated, lambda x: x @ torch.ones(3), lambda x: x.masked_fill(x < 0, -INF).view(3)]
)
def test_guard_leaves_another_error_alone(step, tmp_path):
    guarded = graphdbg.guard(step, dump_root=tmp_path)
    assert note_of(Exception, lambda: guarded(torch.tensor([1.0, -1]))) == ""
    assert not list(tmp_path.iterdir())


def test_an_error_that_the_step_catches_is_no_fault(tmp_path):
    model = nn.Linear(2, 2)
    with graphdbg.guard(dump_root=tmp_path):
        matrix = model(torch.ones(2, 2)) * 0
        try:
            torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            torch.linalg.cholesky(matrix + torch.eye(2)).sum().backward()
    assert not list(tmp_path.iterdir())


def test_why_explains_a_shape_error(engine, tmp_path, capsys):
    x = engine.placeholder(engine.float32)
    product = engine.matmul(x, x)
    recorded = graphdbg.record(engine.Session(), tmp_path / "session")
    note_of(Exception, lambda: recorded.run(product, {x: np.ones((2, 3))}))
    step = graphdbg.record(lambda x: x @ x, tmp_path / "step")
    note_of(RuntimeError, lambda: step(torch.ones(2, 3)))
    for root in ("session", "step"):
        answer = why(tmp_path / root, capsys)
        assert answer["origin"]["file"] == __file__ and answer["symptom"] is None
        assert [(x["dtype"], x["shape"]) for x in answer["inputs"]] == [("float32", [2, 3])] * 2
        main(["why", str(tmp_path / root)])
        assert "float32 (2, 3)" in capsys.readouterr().out


def test_tensorflows_checks(tf):
    x = tf.placeholder(tf.float32, [2])
    y = tf.sqrt(x)
    for check in (
        tf.summary.histogram("h", y),
        tf.check_numerics(y, "y"),
        tf.assert_non_negative(y),
        tf.Assert(tf.reduce_all(tf.is_finite(y)), ["bad"]),
    ):
        call = lambda: graphdbg.guard(tf.Session()).run(check, {x: [1, -1]})  # noqa: B023, E731
        assert "square root of a negative" in note_of(tf.errors.InvalidArgumentError, call)


def test_a_failed_run_has_lost_its_random_numbers_and_its_batch(tf):
    x = tf.placeholder(tf.float32, [2])
    summary = tf.summary.histogram("h", tf.sqrt(x * tf.random.uniform([2], 1, 2)))
    call = lambda: graphdbg.guard(tf.Session()).run(summary, {x: [1, -1]})  # noqa: E731
    note = note_of(tf.errors.InvalidArgumentError, call)
    assert "square root of a negative" in note and "drawn anew" in note
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(-1.0)).get_next()
    summary = tf.summary.histogram("h", tf.sqrt(batch))
    assert "lost with the failed run" in note_of(
        tf.errors.InvalidArgumentError, lambda: graphdbg.guard(tf.Session()).run(summary)
    )


def test_a_label_out_of_range_on_tensorflow(tf):
    labels = tf.placeholder(tf.int32, [2])
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=tf.ones([2, 3]))
    call = lambda: graphdbg.guard(started(tf)).run(loss, {labels: [0, 3]})  # noqa: E731
    assert "the label 3 is out of range" in note_of(tf.errors.InvalidArgumentError, call)


def test_an_id_out_of_range_on_onnx():
    model = session([node("Gather", "table x", "y")], [("x", INT)], table=np.ones((3, 2), "f"))
    note = note_of(Exception, lambda: graphdbg.guard(model).run(None, {"x": np.array([1, 7])}))
    assert "the index 7 is out of range" in note


SCRIPT = """
    import threading, torch
    {}
    def train():
        loss = torch.nn.Linear(2, 1)(torch.ones(2)).abs().neg().log()
        assert not loss.isnan()
    {}
"""


@pytest.mark.parametrize("start", ["train()", "threading.Thread(target=train).start()"])
@pytest.mark.parametrize("is_edited", [True, False])
def test_an_uncaught_assertion_is_printed_with_the_report(tmp_path, start, is_edited):
    script = SCRIPT.format("import graphdbg; graphdbg.guard()" * is_edited, start)
    launcher = () if is_edited else ("-m", "graphdbg", "run", "--guard")
    errors = run_python(tmp_path, script, *launcher, preload="torch").stderr
    assert "log of a negative number" in errors.partition("\nAssertionError\n")[2]
    assert errors.count("log of a negative number") == 1


def test_a_block_leaves_no_hook_behind():
    hooks = sys.excepthook, threading.excepthook
    with graphdbg.guard():
        nn.Linear(1, 1)(torch.ones(1))
    assert hooks == (sys.excepthook, threading.excepthook)


def test_a_summary_that_raises_on_a_nan_is_not_its_origin(tf):
    x = tf.placeholder(tf.float32, [2])
    made = tf.numpy_function(lambda x: x * float("nan"), [x], tf.float32)
    summary = tf.summary.histogram("sizes", tf.identity(made))
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        graphdbg.guard(tf.Session()).run(summary, {x: [1, 2]})
    origin = caught.value.__notes__[0].partition("Origin")[2].partition("Input")[0]
    assert "made = tf.numpy_function" in origin and "HistogramSummary" not in origin
