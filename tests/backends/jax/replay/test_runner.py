"""Every value is in view, through each kind of nesting."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from jax.experimental import io_callback

import graphdbg
from graphdbg.analysis.compare.tensors import is_tf32
from graphdbg.backends.jax.replay import recipe
from graphdbg.backends.rules import budget
from tests.backends.jax.support import blamed, fault_of, recorded, values

BAD = jnp.array([1.0, -1.0])


def log(x):
    return jnp.log(x)  # the log


@jax.custom_jvp
def with_a_jvp(x):
    return log(x)


@jax.custom_vjp
def with_a_vjp(x):
    return log(x)


with_a_jvp.defjvp(lambda given, tangents: (with_a_jvp(*given), tangents[0]))
with_a_vjp.defvjp(lambda x: (with_a_vjp(x), None), lambda _, gradient: (gradient,))
NESTINGS = {
    "jit": jax.jit(log),
    "remat": jax.checkpoint(log),
    "custom_jvp": with_a_jvp,
    "custom_vjp": with_a_vjp,
    "vmap": jax.vmap(log),
    "map": lambda x: lax.map(log, x),
    "scan": lambda x: lax.scan(lambda carry, _: (log(carry), None), x, length=1)[0],
    "reverse scan": lambda x: lax.scan(lambda _, y: (None, log(y)), None, x, reverse=True)[1],
    "while": lambda x: lax.while_loop(lambda c: c[0] < 1, lambda c: (1, log(c[1])), (0, x))[1],
    "cond": lambda x: lax.cond(x[0] > 0, log, jnp.abs, x),
    "platform": lambda x: lax.platform_dependent(x, tpu=jnp.abs, default=log),
    "scan in a cond": lambda x: lax.cond(x[0] > 0, lambda y: lax.map(log, y), jnp.abs, x),
}


@pytest.mark.parametrize("prepare", [jax.jit, lambda function: function], ids=["jitted", "plain"])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_fault_inside_is_blamed_on_its_own_line(nesting, prepare):
    error, _ = fault_of(lambda x: NESTINGS[nesting](jnp.asarray(x)) * 2, BAD, prepare=prepare)
    assert blamed(error).endswith("# the log") and not error.details["other_origins"]
    assert error.details["cause"].startswith("log of a negative number")


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_filter_sees_a_fault_inside_that_reaches_no_result(nesting, tmp_path):
    step = jax.jit(lambda x: jnp.where(x > 0, NESTINGS[nesting](x), 0))
    stand_in = graphdbg.wrap(step, dump_root=tmp_path, commands=["run -f has_inf_or_nan"])
    for x in (abs(BAD), abs(BAD), BAD):
        stand_in(x)
    assert [run.number for run in graphdbg.open_dump(tmp_path).runs] == [3]


def test_each_iteration_has_its_value(tmp_path):
    def step(x):
        doubled = lax.while_loop(lambda y: y < 5, lambda y: y * 2, x)
        return lax.scan(lambda total, y: (total + y, total), doubled, jnp.arange(3.0))

    (total, earlier), run = recorded(step, tmp_path, 1.0)
    assert values(run, "while/mul") == [2, 4, 8] and values(run, "scan/add") == [8, 9, 11]
    assert run.tensor("scan/scan_stack").tolist() == earlier.tolist() and total == 11


def test_a_loop_under_vmap_leaves_a_finished_sample_alone(tmp_path):
    step = jax.vmap(lambda x: lax.while_loop(lambda y: y < 5, lambda y: y * 2, x))
    result, run = recorded(step, tmp_path, jnp.array([1.0, 3.0]))
    assert values(run, "while/carry")[-1] == result.tolist() == [8, 6]


def test_the_bad_iteration_is_found_behind_a_stack_of_all():
    error, _ = fault_of(lambda x: lax.map(log, x).sum(), jnp.array([1.0, -1, 2, 3]))
    assert error.details["origin"]["iteration"] == 1


def test_prints_and_callbacks_fire_once_and_their_answers_are_replayed(capfd):
    calls = []

    def lower(x):
        calls.append(1)
        return np.float32(x - len(calls))

    def step(x):
        jax.debug.print("printed")

        def body(y, _):
            return io_callback(lower, y, y, ordered=True), None

        return log(jax.pure_callback(lower, x, lax.scan(body, x, length=2)[0]))

    error, run = fault_of(step, jnp.float32(5))
    assert len(calls) == 3 and capfd.readouterr().out.count("printed") == 1
    assert values(run, "scan/io_callback") == [4, 2] and blamed(error).endswith("# the log")


def test_a_nan_from_a_callback_is_said_to_come_from_there():
    error, _ = fault_of(
        lambda x: jax.pure_callback(lambda y: np.float32(np.nan), x, x), 1.0 * BAD[0]
    )
    assert "came from the Python function of a pure_callback" in error.details["cause"]


def test_a_reference_is_checked_and_is_written_only_once():
    total = jax.new_ref(jnp.array([4.0, 1.0]))

    def step(x):
        total[...] = jnp.sqrt(total[...] - x)

    error, run = fault_of(step, jnp.array([0.0, 2.0]))
    assert total[0] == 2 and run.tensor("total").tolist() == [4, 1]
    assert error.details["cause"].startswith("square root of a negative number")


def test_a_nan_that_only_the_compiled_function_makes_is_reported_as_that(usual_compiler):
    x = jax.random.uniform(jax.random.key(0), (256,))
    step = jax.jit(lambda a, b: jnp.sqrt(a * a - b * b))
    assert np.isnan(step(x, x)).any(), "this processor has no fused multiply-add"
    error, _ = fault_of(step, x, x, prepare=lambda each: each)
    assert error.details["origin"] is None and "only when compiled" in error.details["cause"]


def test_past_the_budget_only_the_story_of_the_fault_is_kept(monkeypatch):
    monkeypatch.setattr(budget, "BYTES_AT_A_FAULT", 1 << 16)
    monkeypatch.setattr(budget, "RECENT_BYTES", 1 << 16)

    def step(x):
        for _ in range(20):
            x = jnp.cos(x)
        x = log(x - 1)
        for _ in range(20):
            x = jnp.sin(x)
        return x

    error, run = fault_of(step, jnp.ones(4096))
    assert run.record("cos_10").missing and run.summaries[run.record("cos_10").order].min > 0
    assert blamed(error).endswith("# the log") and error.details["because"][0]["node"] == "sub"


def test_float64_is_replayed_as_such_outside_the_block_that_enabled_it():
    with jax.enable_x64(True):
        error, run = fault_of(lambda x: jnp.exp(x), jnp.array([100.0, 1000.0]))
    assert run.tensor("exp")[0] == pytest.approx(np.exp(100)) and "float64" in error.report


def test_inject_changes_each_iteration_and_the_trip_count(capsys):
    step = jax.jit(lambda x: log(lax.while_loop(lambda y: y > 0, lambda y: y - 2, x) + 0.5))
    commands = ["run", "inject while/sub np.maximum(`while/sub`, 0)"]
    graphdbg.wrap(step, commands=commands)(3.0)
    assert "Cured" in capsys.readouterr().out


def next_token(table, position):
    return jnp.argmax(table.T @ jnp.take(table, position, axis=0, mode="fill")[:2])


SAMPLERS = {
    "scan": lambda table: lax.map(lambda k: next_token(table, k), jnp.arange(4)),
    "scan of a lookup": lambda table: lax.map(
        lambda k: table[0, next_token(table, k)], jnp.arange(4)
    ),
    "nested scans": lambda table: lax.map(
        lambda row: lax.map(lambda k: next_token(table, k), row), jnp.array([[0, 2], [1, 0]])
    ),
    "while": lambda table: lax.while_loop(
        lambda state: state[0] < 4,
        lambda state: (state[0] + 1, state[1].at[state[0]].set(next_token(table, state[0]))),
        (0, jnp.zeros(4, int)),
    )[1],
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("room", [1 << 30, 0])
def test_a_nan_that_a_loop_turns_into_a_token_is_a_fault(name, room, monkeypatch):
    monkeypatch.setattr(budget, "BYTES_AT_A_FAULT", room)
    monkeypatch.setattr(budget, "RECENT_BYTES", room)
    error, _ = fault_of(SAMPLERS[name], jnp.ones((2, 1000)))
    assert "finite but wrong" in error.report and "the gather filled in NaN" in error.report


def test_what_each_iteration_makes_alike_is_made_once(tmp_path):
    def looping(table):
        return lax.fori_loop(0, 3, lambda _, x: jnp.exp(table) @ x + 1, jnp.zeros(2))

    _, run = recorded(looping, tmp_path, jnp.zeros((2, 2)))
    assert values(run, "scan/exp") == [[[1, 1], [1, 1]]] * 3
    assert values(run, "scan/dot_general") == [[0, 0], [2, 2], [6, 6]]


@pytest.mark.parametrize("prepare", [jax.jit, lambda function: function], ids=["jitted", "plain"])
def test_a_block_in_float64_is_replayed_as_such(prepare):
    def step(x):
        with jax.enable_x64(True):
            large = jnp.exp(x.astype(jnp.float64) * 100)
            shares = (large / large.sum()).astype(jnp.float32)
        return shares * log(x)

    error, run = fault_of(step, BAD, prepare=prepare)
    assert blamed(error).endswith("# the log") and run.tensor("exp")[0] > 1e40


def test_a_callback_that_raises_on_a_nan_gets_its_origin():
    def refuse():
        raise ValueError("the solution is not finite")

    def step(x):
        y = log(x)
        return lax.cond(jnp.isfinite(y).all(), lambda: y, lambda: jax.pure_callback(refuse, y))

    with pytest.raises(jax.errors.JaxRuntimeError) as raised:
        graphdbg.guard(jax.jit(step))(BAD)
    (note,) = (each for each in raised.value.__notes__ if each.startswith("graphdbg"))
    assert "# the log" in note and "the solution is not finite" in note and "Traceback" not in note


def test_what_later_iterations_make_of_a_spoilt_state_is_no_second_origin():
    def advance(state, x):
        chance = jnp.where(state > -9, state, -jnp.inf)
        return state + log(x), chance - chance

    error, _ = fault_of(lambda x: lax.scan(advance, 0.0, x), jnp.array([1.0, -1, 1]))
    assert blamed(error).endswith("# the log") and not error.details["other_origins"]


def test_products_are_marked_as_tf32_on_a_gpu_unless_they_ask_for_more(tmp_path, monkeypatch):
    def products(x):
        with jax.default_matmul_precision("float32"):
            exact = x @ x
        halves = x.astype("bfloat16")
        named = (jnp.dot(x, x, precision=each) for each in ("high", "highest", "F32_F32_F32"))
        return x @ x, exact, halves @ halves, *named

    def marks(platform):
        marked = recipe._marked
        with monkeypatch.context() as patch:
            patch.setattr(recipe, "_marked", lambda *given: marked(*given[:2], platform))
            _, run = recorded(products, tmp_path / platform, jnp.eye(2))
        return [is_tf32(x) for x in run.graph.nodes.values() if x.op_type == "dot_general"]

    assert marks("gpu") == [False, True, False, True, False, False]
    assert not any(marks("cpu"))
