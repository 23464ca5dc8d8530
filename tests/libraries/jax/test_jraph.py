from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import jax
    import jax.numpy as jnp
    import jraph

    def loss_of(params, graph):
        def edges(_, senders, receivers, __):
            squares = jnp.square((senders - receivers) @ params["edge"]).sum(1, keepdims=True)
            return jnp.sqrt(squares + (0 if FAULTY else 1e-6))  # origin: singular

        network = jraph.GraphNetwork(
            edges, lambda nodes, _, received, __: nodes @ params["node"] + received,
            aggregate_edges_for_nodes_fn=jraph.segment_mean,
            attention_logit_fn=lambda edges, *_: edges, attention_reduce_fn=jnp.multiply,
        )
        return (jnp.square(network(graph).nodes[:, 0]) * jraph.get_node_padding_mask(graph)).sum()

    @jax.jit
    def step(params, graph):
        loss, gradient = jax.value_and_grad(loss_of)(params, graph)
        return jax.tree.map(lambda x, y: x - y / 100, params, gradient), loss

    ring = jraph.GraphsTuple(
        jnp.eye(3), None, jnp.arange(3), jnp.array([1, 2, 0]), None, jnp.array([3]), jnp.array([3])
    )
    params = {"edge": jnp.eye(3), "node": jnp.ones((3, 1))}
    for _ in range(4):
        params, loss = step(params, jraph.pad_with_graphs(ring, 6, 6))
    print(loss)
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
