"""`jaxgraph.jit` under JAX's transformations and around its control flow, with kernels in each."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jit_harness import W, X, assert_same, kernels_in, layer, normal
from kernel_harness import needs_kernels

import jaxgraph


def loss(f):
    return lambda w, x: jnp.sum(f(w, x) ** 2)


# Each takes a function of (w, x) and gives another.
OUTSIDE = {
    "jit": jax.jit,
    "jaxgraph.jit": lambda f: jaxgraph.jit(lambda w, x: f(w, f(w, x))),
    "grad": lambda f: jax.grad(loss(f)),
    "grad of both": lambda f: jax.value_and_grad(loss(f), (0, 1)),
    "grad of grad": lambda f: jax.grad(loss(jax.grad(loss(f)))),
    "jit of grad": lambda f: jax.jit(jax.grad(loss(f))),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w.T, -x)),
    "linearize": lambda f: lambda w, x: jax.linearize(lambda x: f(w, x), x)[1](-x),
    "hessian": lambda f: lambda w, x: jax.hessian(lambda s: loss(f)(w * s[0], x + s[1]))(w[0, :2]),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (None, 2), 1)(w, jnp.stack([x, -x], 2)),
    "vmap of weights": lambda f: lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, w.T]), x),
    "vmap of grad": lambda f: lambda w, x: jax.vmap(jax.grad(loss(f)), (None, 0))(w, x[None]),
    "checkpoint": lambda f: jax.grad(loss(jax.checkpoint(f))),
    "scan": lambda f: lambda w, x: lax.scan(lambda x, _: (f(w, x), x[0]), x, length=2),
    "grad of scan": lambda f: jax.grad(
        loss(lambda w, x: lax.fori_loop(0, 2, lambda _, x: f(w, x), x))
    ),
    "cond": lambda f: lambda w, x: lax.cond(x[0, 0] != 0, f, lambda w, x: x, w, x),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_transformation_gives_what_it_gives_of_jax_jit(name):
    ours, theirs = (OUTSIDE[name](jit(layer)) for jit in (jaxgraph.jit, jax.jit))
    assert_same(ours(W, X), theirs(W, X))


@needs_kernels
@pytest.mark.parametrize("name", OUTSIDE)
def test_no_product_is_left_to_xla_under_a_transformation(name):
    text = jax.jit(OUTSIDE[name](jaxgraph.jit(layer))).lower(W, X).as_text()
    assert "custom_call @jaxgraph" in text and "dot_general" not in text


@needs_kernels
def test_the_backward_pass_alone_has_kernels():
    _, pull = jax.vjp(jaxgraph.jit(layer), W, X)
    assert kernels_in(lambda pull, x: pull(x), pull, X)[0] >= 2


def counted_loop(w, x):
    return lax.while_loop(
        lambda c: c[0] < x[0, 0] ** 2 + 2, lambda c: (c[0] + 1, layer(w, c[1])), (0, x)
    )


BODIES = {
    "scan": lambda w, x: lax.scan(lambda x, w: (layer(w, x), x[0]), x, jnp.stack([w, w.T, w])),
    "while": counted_loop,
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, layer, lambda w, x: layer(w.T, x), w, x),
    "nested": lambda w, x: lax.map(lambda x: counted_loop(w, x), jnp.stack([x, -x])),
    "grad of scan": OUTSIDE["grad of scan"](layer),
}


@needs_kernels
@pytest.mark.parametrize("name", BODIES)
def test_bodies_get_kernels(name):
    fast = jaxgraph.jit(BODIES[name])
    for x in (X, -X):
        assert_same(fast(W, x), jax.jit(BODIES[name])(W, x))
    assert kernels_in(fast, W, X)[1]


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, dy: (jnp.clip(dy, -0.1, 0.1),))
rounded = jax.custom_jvp(lambda x: jnp.round(x * 0) + x)
rounded.defjvp(lambda x, dx: (rounded(*x), 3 * dx[0]))


@pytest.mark.parametrize("rule", [clipped, rounded, lax.stop_gradient, jax.checkpoint(jnp.sin)])
def test_derivative_rules_inside_hold_outside(rule):
    def function(w, x):
        return layer(w, rule(layer(w, x)))

    want = jax.grad(loss(function))(W, X)
    assert_same(jax.grad(loss(jaxgraph.jit(function)))(W, X), want)
    assert_same(jaxgraph.jit(jax.grad(loss(function)))(W, X), want)


def test_a_function_may_close_over_tracers():
    def outer(jit):
        return jax.grad(lambda w: jit(lambda x: layer(w, x).sum())(X))

    assert_same(outer(jaxgraph.jit)(W), outer(jax.jit)(W))


def test_gradients_skip_integers_and_unused_arguments():
    def function(w, ids, unused):
        return layer(w, jnp.asarray(X)[ids]).sum(), ids + 1

    def gradients(jit):
        every = jax.grad(jit(function), (0, 1, 2), has_aux=True, allow_int=True)
        (dw, dids, dunused), aux = every(W, jnp.arange(90), X)
        assert dids.dtype == jax.dtypes.float0
        return dw, dunused, aux

    assert_same(gradients(jaxgraph.jit), gradients(jax.jit))


def test_a_linear_function_can_be_transposed():
    fast = jaxgraph.jit(lambda x: x @ W)
    assert_same(jax.linear_transpose(fast, X)(X), (jnp.asarray(X) @ W.T,))


def test_collectives_reach_an_outer_vmap():
    def function(x):
        return lax.pmean(layer(W, x), "batch") + lax.axis_index("batch")

    xs = normal(3, 96, 64)
    ours, theirs = (jax.vmap(jit(function), axis_name="batch") for jit in (jaxgraph.jit, jax.jit))
    assert_same(ours(xs), theirs(xs))


@pytest.mark.parametrize("shape", ["96, 64", "rows, 64"])
def test_an_exported_function_needs_no_kernels(shape):
    """It may be loaded in a process that has none."""
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
    exported = jax.export.export(jax.jit(jaxgraph.jit(layer)))(W, spec)
    assert_same(exported.call(W, X), layer(W, X))


def test_checkify_sees_inside():
    from jax.experimental import checkify

    def function(w, x):
        checkify.check(x[0, 0] > 100, "too small")
        return layer(w, x)

    error, y = checkify.checkify(jaxgraph.jit(function))(W, X)
    assert "too small" in error.get()
    assert_same(y, layer(W, X))
