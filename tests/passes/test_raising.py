"""Spelt-out softmax, norms and activations become single ops, and give what they gave before."""

import os
import random
from collections import Counter
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from spellings import SPELLINGS, by_deviation

import jaxgraph
from jaxgraph import reference
from jaxgraph.graph.logarithms import with_direct_logarithms
from jaxgraph.ops import OPS, traits_of
from jaxgraph.passes.context import Context
from jaxgraph.passes.pipeline import optimize

RAISED = {"SoftMax", "LogSoftmax", "LogSumExp", "GELU", "LayerNorm", "RMSNorm", "GroupNorm"}
RAISED |= {"BatchNormForwardTraining"}
GRADIENTS = {traits_of(kind).gradient_of: kind for kind in OPS} | {"LogSumExp": "LogSumExp"}
INNER = {"Exp", "ReduceMax", "Sqrt", "Pow", "Square", "Tanh", "Erf", "Erfc", "Equal"}
LOWEST = np.finfo(np.float32).min


def kinds(graph):
    return Counter(op.kind for op in graph.ops)


def has_one_gradient(graph, kind):
    found = kinds(graph)
    if kind == "LogSumExp":
        return "ReduceMax" not in found and ("Exp" in found) != ("SoftMax" in found)
    return found[GRADIENTS[kind]] == 1


def raised(function, *args, **context):
    return optimize(jaxgraph.from_jax(function, *args), Context(**context))


def with_gradients(function):
    def both(dy, *args):
        y, pull_back = jax.vjp(function, *args)
        return y, pull_back(dy)

    return both


@cache
def traced(name, dtype="float32"):
    """A spelling with its gradients, arguments for that, and its graph before and after."""
    spelling, rng = SPELLINGS[name], np.random.default_rng(0)
    args = [rng.normal(0.3, size=s).astype(dtype) for s in (spelling.shape, *spelling.parameters)]
    results = jax.eval_shape(spelling.function, *args)
    dy = jax.tree.map(lambda y: rng.normal(size=y.shape).astype(y.dtype), results)
    function = with_gradients(spelling.function)
    graph = jaxgraph.from_jax(function, dy, *args)
    return function, (dy, *args), graph, optimize(graph, Context())


def evaluated(graph, args):
    """Op for op, so that the Log of a SoftMax is not read as a LogSoftmax."""
    given = zip(graph.inputs, jax.tree.leaves(args), strict=False)
    inputs = {**graph.values, **{tensor.id: value for tensor, value in given}}
    return list(reference.walk(graph, inputs, reference.interpreter.rounded).values())


def assert_same(got, want, tolerance=2e-5):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        x, y = (np.asarray(each, np.float64) for each in (x, y))
        size = np.abs(y[np.abs(y) < 1e30]).max(initial=1)
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance * size)


def with_special_values(args):
    """The arguments again, with NaN, infinities or masks in x, and then with a NaN in dy."""
    dy, x, *parameters = args
    for first, second in ((np.nan, 1), (np.inf, 1), (-np.inf, 1), (np.inf, -np.inf)):
        changed = x.copy()
        changed.flat[:2] = first, second
        yield dy, changed, *parameters
    for value in (0, -np.inf):
        yield dy, np.full_like(x, value), *parameters
    first = jax.tree.map(lambda y: np.arange(y.size).reshape(y.shape) == 0, dy)
    yield jax.tree.map(lambda y, at: np.where(at, np.nan, y), dy, first), x, *parameters


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_one_op_and_its_gradient_another(name):
    spelling, found = SPELLINGS[name], kinds(traced(name)[3])
    wanted = Counter([spelling.kind] if spelling.kind else [])
    if spelling.kind and spelling.has_gradient_op:
        wanted[GRADIENTS[spelling.kind]] = 1
        # LogSumExp's gradient takes the exponentials again. In newer JAX it is a softmax.
        assert INNER & found.keys() <= ({"Exp"} if spelling.kind == "LogSumExp" else set())
    if spelling.kind == "LogSumExp":
        del found["SoftMax"]
    assert {k: n for k, n in found.items() if (traits_of(k).gradient_of or k) in RAISED} == wanted


@pytest.mark.parametrize("name", [name for name, each in SPELLINGS.items() if each.kind])
def test_the_values_stay_with_nan_infinities_and_masked_rows(name):
    _, args, before, after = traced(name)
    cases = [args, *with_special_values(args)]
    if "Norm" not in SPELLINGS[name].kind and "GELU" not in SPELLINGS[name].kind:
        cases += [(args[0], x, *args[2:]) for x in (args[1] * 200, np.full_like(args[1], LOWEST))]
    for case in cases:
        assert_same(evaluated(after, case), evaluated(before, case))


COMPILED = [
    "softmax", "softmax-log", "softmax-where", "log-softmax", "logsumexp", "layer-linen",
    "rms-llama", "group-linen", "batch-linen", "gelu-tanh", "gelu-erfc",
]  # fmt: skip


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_it_agrees_with_jax_on_special_values(name):
    function, args, _, _ = traced(name)
    ours, theirs = jaxgraph.jit(function), jax.jit(function)
    for case in (args, *with_special_values(args)):
        assert_same(ours(*case), theirs(*case))


@pytest.mark.parametrize(
    "name", ["softmax", "layer-linen", "layer-equinox", "group-nnx", "gelu-tanh"]
)
def test_bf16_is_raised_and_is_as_near_to_f32_as_before(name):
    _, args, before, after = traced(name, "bfloat16")
    assert kinds(after)[GRADIENTS[SPELLINGS[name].kind]] == 1
    wide = jax.tree.map(lambda x: x.astype(np.float32), args)
    exact = evaluated(traced(name)[2], wide)
    for want, old, new in zip(exact, evaluated(before, args), evaluated(after, args), strict=True):
        errors = [np.linalg.norm(x.astype(np.float32) - want) for x in (old, new)]
        assert errors[1] <= max(errors[0], 2**-8 * np.linalg.norm(want))


_MISTAKES = {"Add": "Subtract", "Subtract": "Add", "Divide": "Multiply"}


def with_a_mistake(graph, rng):
    """One op has another kind, another number or another operand."""
    position = rng.choice([n for n, op in enumerate(graph.ops) if op.outputs[0].dtype.is_float])
    op = graph.ops[position]
    if op.kind == "Constant":
        op = replace(op, attrs={**op.attrs, "value": repr(float(op.attrs["value"]) * 1.01 + 1e-3)})
    elif op.kind == "Divide" or (op.kind in _MISTAKES and rng.random() < 0.5):
        # Another divisor could blow up a sum that is all rounding.
        op = replace(op, kind=_MISTAKES[op.kind])
    else:
        earlier = [*graph.inputs, *(each.outputs[0] for each in graph.ops[:position])]
        which, inputs = rng.randrange(len(op.inputs)), list(op.inputs)
        inputs[which] = rng.choice([t for t in earlier if t.type == inputs[which].type])
        op = replace(op, inputs=tuple(inputs))
    return replace(graph, ops=(*graph.ops[:position], op, *graph.ops[position + 1 :]))


@pytest.mark.parametrize("name", [name for name, each in SPELLINGS.items() if each.kind])
def test_a_form_with_one_op_changed_keeps_its_own_values(name):
    (_, args, graph, _), rng = traced(name), random.Random(name)
    for _ in range(3 * int(os.environ.get("JAXGRAPH_TEST_SCALE", "1"))):
        changed = with_direct_logarithms(with_a_mistake(graph, rng))
        assert_same(evaluated(optimize(changed, Context()), args), evaluated(changed, args), 1e-4)


def test_a_rounding_that_shows_in_the_result_stays():
    def rounded_then_scaled(x, gamma):
        return jax.nn.standardize(x).astype(jnp.bfloat16) * gamma

    graph = raised(rounded_then_scaled, jnp.ones((4, 8)), jnp.ones(8))
    assert [len(op.inputs) for op in graph.ops if op.kind == "LayerNorm"] == [1]
    assert kinds(graph)["TypeCast"] == 2


@pytest.mark.parametrize(
    "name", ["log-softmax", "logsumexp", "layer-linen", "rms-linen", "gelu-erf"]
)
@pytest.mark.parametrize("loss", ["weighted", "squared"])
def test_a_gradient_alone_is_raised(name, loss):
    spelling, args = SPELLINGS[name], traced(name)[1]

    def total(dy, *args):
        y = spelling.function(*args)
        return (y * (dy if loss == "weighted" else y)).sum()

    graph = jaxgraph.from_jax(jax.grad(total, 1), *args)
    after = optimize(graph, Context())
    assert has_one_gradient(after, spelling.kind)
    assert_same(evaluated(after, args), evaluated(graph, args))


@pytest.mark.parametrize("name", ["cross-entropy-mean", "gelu-tanh"])
def test_so_is_that_of_a_mean(name):
    spelling, x = SPELLINGS[name], traced(name)[1][1]
    graph = jaxgraph.from_jax(jax.grad(lambda x: spelling.function(x).mean()), x)
    after = optimize(graph, Context())
    assert has_one_gradient(after, spelling.kind)
    assert_same(evaluated(after, x), evaluated(graph, x), 1e-6)


@pytest.mark.parametrize("name", ["layer-linen", "layer-equinox", "group-linen", "group-equinox"])
def test_the_gradients_of_the_parameters_come_from_the_same_op(name):
    found = kinds(traced(name)[3])
    assert found.total() - found["StaticReshape"] == 2


@pytest.mark.parametrize("name", ["layer-linen", "layer-equinox", "rms-linen", "group-linen"])
def test_every_norm_along_a_residual_stream_is_raised(name):
    spelling, (dy, *args) = SPELLINGS[name], traced(name)[1]

    def blocks(x, *parameters):
        for _ in range(3):
            x += jnp.sin(spelling.function(x, *parameters))
        return spelling.function(spelling.function(x, *parameters) + x, *parameters)

    graph = jaxgraph.from_jax(with_gradients(blocks), dy, *args)
    after = optimize(graph, Context())
    assert kinds(after)[GRADIENTS[spelling.kind]] == 5
    assert not INNER & kinds(after).keys()
    assert_same(evaluated(after, (dy, *args)), evaluated(graph, (dy, *args)))


def test_one_softmax_may_have_two_backward_passes():
    def function(x, first, second):
        _, pull_back = jax.vjp(jax.nn.softmax, x)
        return pull_back(first)[0] + pull_back(second)[0]

    args = tuple(np.random.default_rng(0).normal(size=(3, 6, 5)).astype(np.float32))
    graph = raised(function, *args)
    assert kinds(graph)["SoftMaxBackward"] == 2
    assert_same(evaluated(graph, args), [function(*args)])


def test_a_softmax_whose_exponentials_are_needed_stays_as_written():
    def function(x):
        e = jnp.exp(x - x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True), e

    assert "SoftMax" not in kinds(raised(function, jnp.ones((4, 8))))


def test_two_norms_may_take_their_parameters_from_each_other():
    def exchanged(a, b):
        return by_deviation(a, b.var(0), b.mean(0), 0), by_deviation(b, a.var(0), a.mean(0), 0)

    args = tuple(np.random.default_rng(0).normal(size=(2, 6, 5)).astype(np.float32))
    graph = jaxgraph.from_jax(exchanged, *args)
    assert_same(evaluated(optimize(graph, Context()), args), evaluated(graph, args))


def test_a_raised_op_stands_for_the_ops_that_it_replaces():
    _, _, before, after = traced("layer-linen")
    origins = {origin.id for op in after.ops for origin in op.stands_for}
    assert {op.id for op in before.ops if op.kind not in ("Constant", "StaticReshape")} <= origins


@pytest.mark.parametrize("kind", ["Exp", "ReduceSum", "Subtract"])
def test_nothing_is_raised_across_a_cut_or_a_placement(kind):
    graph = jaxgraph.from_jax(jax.nn.softmax, jnp.ones((4, 8)))
    [inner] = [op for op in graph.ops if op.kind == kind]
    assert "SoftMax" in kinds(optimize(graph, Context()))
    assert "SoftMax" not in kinds(optimize(graph, Context(cuts=[inner.outputs[0].id])))
    assert "SoftMax" not in kinds(optimize(graph, Context(place={inner.id: "cpu:1"})))


def test_the_gradient_of_relu_reads_its_result():
    function = with_gradients(lambda x: jax.nn.relu(x * 2))
    x = np.array([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], np.float32)
    graph = raised(function, x, x)
    [gate] = [op for op in graph.ops if op.kind == "Greater"]
    assert graph.producers[gate.inputs[0].id].kind == "ReLU"
    assert_same(evaluated(graph, (x[::-1], x)), function(x[::-1], x))
