from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import jax
    import jax.numpy as jnp
    from ott.geometry import pointcloud
    from ott.solvers import linear

    @jax.jit
    @jax.value_and_grad
    def cost(x, y):
        y = y / (jnp.linalg.norm(y, axis=1, keepdims=True) + (0 if FAULTY else 1e-6))  # origin: 0
        weights = jnp.array([0.5, 0.25, 0.25, 0.0])
        cloud = pointcloud.PointCloud(x, y, epsilon=0.1)
        return linear.solve(cloud, a=weights, max_iterations=50).reg_ot_cost

    x, y = jax.random.normal(jax.random.key(0), (2, 4, 2))
    for _ in range(3):
        value, gradient = cost(x, y.at[1].set(0))
        x -= gradient / 10
    print(value)
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
