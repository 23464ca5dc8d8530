from pathlib import Path

import jax
import numpy as np
import optax
from jax import lax
from jax import numpy as jnp

import graphdbg
from graphdbg.repro.writers import JAX
from tests.repro.support import dump_of, repro_of, untried_ops
from tests.support import shell

UNARY = (
    "abs acos asin asinh atan atanh cbrt ceil cos cosh digamma erf erf_inv erfc exp exp2 expm1 "
    "floor is_finite lgamma log log1p logistic neg rsqrt sign sin sinh sqrt square tan tanh "
    "cumlogsumexp cummax cumprod cumsum"
)
BINARY = "add atan2 div eq ge gt igamma le lt max min mul ne pow rem sub dot"


def every_op(x, y):
    mask, image, both = x > y, x[None, None], lax.complex(x, y)
    made = [getattr(lax, name)(x) for name in UNARY.split()]
    made += [getattr(lax, name)(x, y) for name in BINARY.split()]
    made += [f(x, 1) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, lax.top_k)]
    return [
        *made, lax.acosh(x + 1), both.real, both.imag, mask & ~mask, mask | mask, mask.all(), x**3,
        mask.any(), lax.clamp(0.2, x, y), jnp.where(mask, x, 0), x.astype(int), x.T, x[1:],
        x.ravel(), jnp.linalg.svd(x),
        jnp.concatenate([x, y]), jnp.stack([x, y]), x[np.array([1, 0])], lax.linalg.lu(x),
        lax.conv(image, image, (1, 1), "SAME"), jnp.linalg.cholesky(x * np.eye(2)),
        jnp.linalg.eigh(x), lax.linalg.triangular_solve(x, y), jax.grad(lambda z: (z * z).sum())(x),
    ]  # fmt: skip


def test_each_call_gives_what_its_op_gave(tmp_path):
    x, y = np.random.default_rng(0).uniform(0.3, 0.9, (2, 2, 2)).astype(np.float32)
    graphdbg.record(jax.jit(every_op), tmp_path)(x, y)
    assert not untried_ops(JAX, graphdbg.open_dump(tmp_path).latest)


def test_a_gradient_inside_one_of_its_own_functions():
    repro = repro_of(jax.jit(jax.grad(lambda x: jnp.linalg.norm(x, axis=1).sum())), np.eye(3, 2))
    assert "jax.vjp(forward, x)" in repro.code and "x[2, :]" in repro.said
    assert repro.is_mended_by("jnp.sqrt(", "jnp.sqrt(1e-6 + ")


def test_a_gradient_in_one_iteration_of_a_scan():
    def loss(start):
        return lax.scan(lambda x, _: (x - 1, jnp.sqrt(x)), start, length=3)[1].sum()

    repro = repro_of(jax.jit(jax.value_and_grad(loss)), 2.0)
    assert "jax.vjp(" in repro.code and repro.is_mended_by("jnp.sqrt(", "jnp.sqrt(1e-6 + ")


def test_a_second_derivative_is_shown_by_two_backward_passes():
    slope = jax.grad(lambda x: (x**1.5).sum())
    repro = repro_of(jax.jit(jax.grad(lambda x: slope(x).sum())), np.array([1.0, 0.0]))
    assert repro.code.count("jax.vjp(") == 2
    assert repro.is_mended_by("jnp.power(", "jnp.power(1e-6 + ")


def test_a_hand_written_gradient_is_called_by_the_backward_pass():
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, x), lambda x, upstream: (upstream / x,))
    repro = repro_of(jax.jit(jax.grad(lambda x: same(x).sum())), np.array([1.0, 0.0]))
    assert "jax.custom_vjp(" in repro.code and "jax.vjp(" in repro.code
    assert repro.is_mended_by("upstream / x", "upstream / (x + 1e-6)")


def test_the_gradient_of_a_decomposition_is_shown_by_the_backward_pass():
    repro = repro_of(jax.jit(jax.grad(lambda x: jnp.linalg.eigh(x)[1].sum())), np.eye(2))
    assert "jax.vjp(" in repro.code
    assert repro.is_mended_by("linalg.eigh(", "linalg.eigh(np.diag([0, 0.1]) + ")


def test_a_fault_in_the_update():
    optimizer = optax.adam(0.1, eps=0.0)
    gradients = jnp.array([1.0, 0.0])
    repro = repro_of(jax.jit(optimizer.update), gradients, optimizer.init(gradients))
    assert repro.is_mended_by("+ 0.0", "+ 1e-8")


def test_float64_is_switched_on():
    with jax.enable_x64(True):
        dump = dump_of(jax.jit(lambda x: jnp.exp(x)), np.array([100.0, 800.0]))
    done = shell("repro", dump, preload="jax")  # the setting would stay on in this process
    assert done.returncode == 0, done.stdout
    assert 'update("jax_enable_x64", True)' in Path("repro/repro.py").read_text()


def test_a_mask_of_infinities_stands_in_the_call():
    attend = jax.jit(lambda x, mask: jax.nn.softmax(jnp.where(mask, x, -jnp.inf)))
    repro = repro_of(attend, np.ones((2, 3)), np.array([[True] * 3, [False] * 3]))
    assert "jnp.maximum(-np.inf, " in repro.code
    assert repro.is_mended_by("[-np.inf, -np.inf]", "[-1e9, -1e9]")
