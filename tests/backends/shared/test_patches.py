import pytest

from tests.support import python, script

FROZEN = """
    import gc, graphdbg
    {make}
    gc.freeze()
    try:
        with graphdbg.guard():
            step()
    except graphdbg.NumericsError as error:
        print(error.details["cause"], gc.get_freeze_count() > 1000)
"""
MADE_EARLIER = {
    "session": "import graphdbg.mini as tf; y, session = tf.log(-1.0), tf.Session()"
    "; step = lambda: session.run(y)",
    "jitted": "import jax; step = jax.jit(lambda: jax.numpy.log(-1.0))",
}


@pytest.mark.parametrize("kind", MADE_EARLIER)
def test_what_a_program_has_frozen_is_found_and_stays_frozen(tmp_path, kind):
    done = python(script(tmp_path, FROZEN.format(make=MADE_EARLIER[kind])))
    assert "log of a negative" in done.stdout and done.stdout.endswith("True\n")
