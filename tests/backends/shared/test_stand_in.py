"""A stand-in for a session behaves as the session does, on each engine."""

import collections
import gc

import numpy as np
import pytest

import graphdbg
from tests.support import started


@pytest.fixture
def model(engine):
    x = engine.placeholder(engine.float32, [], name="x")
    return x, engine.square(x, name="y")


def run_count(root):
    return len(graphdbg.open_dump(root).runs)


def test_nested_fetches_keep_their_structure_and_types(engine, model, tmp_path):
    x, y = model
    Pair = collections.namedtuple("Pair", "a b")
    fetches = {"pair": Pair(y, [x, "y:0"]), "op": y.op, "empty": ()}
    bare = engine.Session()
    result = graphdbg.record(bare, tmp_path).run(fetches, {"x:0": 3})
    assert result == bare.run(fetches, {x: 3}) == {"pair": (9, [3, 9]), "op": None, "empty": ()}
    assert type(result["pair"]) is Pair and type(result["pair"].a) is np.float32


def test_empty_fetches_open_no_prompt(engine, model, capsys):
    session = graphdbg.wrap(engine.Session(), commands=["run"])
    assert (session.run([]), session.run({"a": ()})) == ([], {"a": ()})
    assert capsys.readouterr().out == ""


def test_make_callable(engine, model, tmp_path):
    x, y = model
    session = graphdbg.record(engine.Session(), tmp_path)
    assert session.make_callable(y, [x])(4) == 16
    assert session.make_callable(engine.constant(2))() == 2
    assert run_count(tmp_path) == 2


def test_eval_and_run_use_the_default_session(engine, model, tmp_path):
    x, y = model
    session = graphdbg.record(engine.Session(), tmp_path)
    with session.as_default():
        assert y.eval({x: 2}) == 4
        y.op.run({x: 2})
    assert y.eval({x: 3}, session=session) == 9
    assert run_count(tmp_path) == 3


def test_with_makes_it_the_default_and_closes_it(engine, model, tmp_path):
    x, y = model
    bare = engine.Session()
    with graphdbg.record(bare, tmp_path) as session:
        assert engine.get_default_session() is session and y.eval({x: 2}) == 4
    assert engine.get_default_session() is None and run_count(tmp_path) == 1
    with pytest.raises(RuntimeError, match="closed"):
        bare.run(y, {x: 1})


def test_it_passes_for_a_session_and_dropping_it_closes_nothing(engine, model):
    x, y = model
    bare = started(engine)
    session = graphdbg.wrap(bare, commands=["run", "run"])
    assert isinstance(session, engine.Session) and session.graph is bare.graph
    session.run(y, {x: 1})
    del session
    gc.collect()
    assert bare.run(y, {x: 2}) == 4


def test_an_error_in_a_skipped_run_opens_the_prompt_with_its_inputs(engine, capsys):
    x = engine.placeholder(engine.float32)
    with pytest.raises(engine.errors.InvalidArgumentError):
        session = graphdbg.wrap(engine.Session(), commands=["run -t 9", "pt Neg"])
        session.run(engine.reshape(-x, [2]), {x: [7, 7, 7]})
    assert "-7.0  -7.0  -7.0" in capsys.readouterr().out


def test_something_else_is_refused_in_words():
    with pytest.raises(TypeError, match="cannot debug a dict"):
        graphdbg.wrap({})
