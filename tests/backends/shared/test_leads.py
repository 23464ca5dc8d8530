import json
import linecache
import pickle
import re
import threading
import warnings

import numpy as np
import pytest

import graphdbg
from tests.support import python, script, shell


@pytest.fixture
def fault_of(mini):
    """fault_of(make) guards a session, feeds it what `make` gives, and returns the report."""
    x = mini.placeholder(mini.float32, [2], name="x")
    total = mini.reduce_sum(x)

    def feed(make):
        session = graphdbg.guard(mini.Session())
        with pytest.raises(graphdbg.NumericsError) as caught:
            session.run(total, {x: make()})
        return caught.value

    return feed


def quoted(error):
    return [linecache.getline(x["file"], x["line"]).strip() for x in error.details["because"]]


@pytest.fixture(autouse=True)
def no_earlier_warnings():
    globals().pop("__warningregistry__", None)


def roots():
    return np.sqrt(np.float32([1, -1]))


@pytest.mark.parametrize("action", ["always", "ignore"])
def test_the_line_that_made_a_fed_nan_is_a_lead_even_if_its_warning_is_hidden(fault_of, action):
    def make():
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter(action)
            value = roots()
        assert len(shown) == (action == "always")
        return value

    error = fault_of(make)
    assert quoted(error) == ["return np.sqrt(np.float32([1, -1]))"]
    assert "numpy.sqrt made a NaN outside the graph, which may be the one in x" in error.report
    dumped = shell("why", error.dump_path, "--json", preload="graphdbg")
    assert json.loads(dumped.stdout)["because"] == error.details["because"]


@pytest.mark.filterwarnings("ignore")
def test_leads_fit_what_was_fed(fault_of):
    def standardized():
        logs = np.log(np.float32([0, 1]))
        return logs - logs.min()

    def overflowed():
        roots()
        return np.exp(np.float32([1, 1000]))

    def read_from_a_file():
        np.exp(np.float32(1000))
        np.float32([np.nan]).astype(int)
        return np.float32([1, np.nan])

    both = ["return logs - logs.min()", "logs = np.log(np.float32([0, 1]))"]
    assert quoted(fault_of(standardized)) == both
    assert quoted(fault_of(overflowed)) == ["return np.exp(np.float32([1, 1000]))"]
    assert quoted(fault_of(read_from_a_file)) == []


@pytest.mark.filterwarnings("ignore")
def test_a_fault_that_the_graph_made_has_no_lead(mini):
    x = mini.placeholder(mini.float32, [], name="x")
    session = graphdbg.guard(mini.Session())
    roots()
    with pytest.raises(graphdbg.NumericsError) as caught:
        session.run(mini.log(x), {x: -1})
    assert "numpy.sqrt" not in graphdbg.open_dump(caught.value.dump_path).latest.graph.nodes


@pytest.mark.filterwarnings("ignore")
def test_another_thread_is_heard(fault_of):
    def make():
        made = []
        thread = threading.Thread(target=lambda: made.append(roots()))
        thread.start()
        thread.join()
        return made[0]

    assert quoted(fault_of(make)) == ["return np.sqrt(np.float32([1, -1]))"]


def test_filters_act_compare_and_pickle_as_they_would_without_graphdbg(mini):
    def filtered():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "Invalid VALUE")
            np.log(np.float32(0))
            with pytest.raises(RuntimeWarning, match="invalid value"):
                roots()
            warnings.simplefilter("ignore")  # moves the first one, and adds none
            return list(warnings.filters), np.geterr(), np.geterrcall()

    bare = filtered()
    session = graphdbg.guard(mini.Session())
    guarded = filtered()
    session.run(mini.constant(1.0))
    assert guarded == bare and repr(guarded) == repr(bare)
    first, second = (each[1] for each in pickle.loads(pickle.dumps(guarded[0]))[:2])
    assert first.match("anything") and second == re.compile("Invalid VALUE", re.IGNORECASE)


def test_a_warning_that_was_shown_before_the_guard_began_is_a_lead(tmp_path):
    source = """
        import numpy as np
        import graphdbg, graphdbg.mini as tf

        returns = np.log(np.float32([2, -1]))
        x = tf.placeholder(tf.float32, [2], name="x")
        graphdbg.guard(tf.Session()).run(x * 2, {x: returns})
    """
    done = python(script(tmp_path, source), preload="graphdbg")
    assert "in x\n        program.py:5   returns = np.log(np.float32([2, -1]))" in done.stderr


LOADER = """
    import multiprocessing, sys
    import numpy as np
    import graphdbg.mini as tf

    def load(level):
        return np.sqrt(np.float32(level))

    if __name__ == "__main__":
        x = tf.placeholder(tf.float32, [], name="x")
        with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
            for level in pool.map(load, [1, -1, -2]):
                print(tf.Session().run(x * 2, {x: level}), np.geterr())
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_is_heard_and_its_warning_is_printed_as_usual(
    tmp_path, private_home, method
):
    path = script(tmp_path, LOADER)
    bare = python(path, method, preload="graphdbg")
    done = shell("run", "--guard", path, method, preload="graphdbg")
    assert done.stdout.splitlines() == bare.stdout.splitlines()[:1]
    assert "invalid value encountered in sqrt" in bare.stderr
    assert done.stderr.startswith(bare.stderr)
    assert "program.py:7   return np.sqrt(np.float32(level))" in done.stderr
    assert not list((private_home / "TMPDIR").glob("graphdbg-leads-*"))


def test_a_forked_data_loader_is_heard(tmp_path):
    source = """
        import numpy as np, torch

        class Levels(torch.utils.data.Dataset):
            def __getitem__(self, k):
                return np.log(np.float32([2.5 - k]))

        model = torch.nn.Linear(1, 1)
        for x in torch.utils.data.DataLoader(Levels(), sampler=range(4), num_workers=1):
            model(x).sum().backward()
    """
    done = shell("run", "--guard", script(tmp_path, source), preload="torch")
    assert "numpy.log made a NaN outside the graph" in done.stderr
    assert "program.py:6   return np.log(np.float32([2.5 - k]))" in done.stderr
