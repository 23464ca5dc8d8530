from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import jax
    import jax.numpy as jnp
    import lineax as lx

    @jax.jit
    def smooth(points, heights):
        gaps = points[:, None] - points
        kernel = jnp.sin(gaps) / gaps if FAULTY else jnp.sinc(gaps)  # origin: 0
        system = lx.MatrixLinearOperator(kernel + jnp.eye(6), lx.positive_semidefinite_tag)
        return lx.linear_solve(system, heights, lx.CG(1e-5, 1e-5)).value

    print(smooth(jnp.linspace(0, 2, 6), jnp.arange(6.0)))
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
