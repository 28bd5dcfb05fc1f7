"""Each kind's declared traits, held against its jaxpr and its NumPy reference."""

import math

import jax
import jax.extend
import numpy as np
import pytest
from op_table import CASES, Case

import jaxgraph
from jaxgraph import reference
from jaxgraph.graph import DType, FpMath
from jaxgraph.ops import OPS, Traits, flops, reduction_length, traits_of
from jaxgraph.ops.jaxprs import jaxpr_of

PRODUCTS = {"dot_general", "conv_general_dilated"}
REDUCING = ("sort", "reduce", "scatter", "cum", "top_k", "arg")
KINDS = sorted({case.kind for case in CASES})


def kinds_with(test):
    return pytest.mark.parametrize("kind", [kind for kind in KINDS if test(traits_of(kind))])


def ops_of(kind):
    ops = (case.build().ops[0] for case in CASES if case.kind == kind)
    return [op for op in ops if all(t.size for t in (*op.inputs, *op.outputs))]


def equations(op):
    def flatten(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from flatten(inner)

    return list(flatten(jaxpr_of(op, FpMath()).jaxpr))


def reduces(primitive):
    return primitive != "reduce_precision" and primitive.startswith(REDUCING)


def evaluate(op, draw):
    operands = [reference.store(draw(t.shape), t.dtype) for t in op.inputs]
    with np.errstate(all="ignore"):
        return operands, reference.evaluate(op, operands)[0]


def noise(shape):
    return np.random.default_rng(shape).normal(0, 3, shape)


@pytest.mark.parametrize("kind", KINDS)
def test_the_form_is_that_of_the_jaxpr(kind):
    traits, traced = traits_of(kind), [(op, equations(op)) for op in ops_of(kind)]
    primitives = {each.primitive.name for _, found in traced for each in found}
    assert traits.built_in and traits.form != "unknown"
    assert traits.product == bool(primitives & PRODUCTS)
    assert traits.elementwise == reference.REFERENCES[kind].elementwise
    assert (traits.terms is not None) == (traits.product or traits.may_reduce)
    if traits.product:
        return
    assert traits.may_reduce == any(map(reduces, primitives)) or traits.family == "pooling"
    for op, found in traced:
        for each in found:
            if each.primitive.name == "reduce_sum" and traits.family != "pooling":
                (operand,), (result,) = each.invars, each.outvars
                assert operand.aval.size // result.aval.size <= reduction_length(op)


@kinds_with(lambda traits: traits.product)
def test_a_product_of_ones_counts_its_terms(kind):
    for op in ops_of(kind):
        has_bias = len(op.inputs) > 2 and traits_of(op).role(2) == "bias"
        counts = evaluate(op, np.ones)[1] - has_bias
        assert flops(op) == 2 * counts.sum()
        assert counts.max() <= reduction_length(op)


@kinds_with(lambda traits: traits.moves)
def test_what_moves_keeps_its_values(kind):
    in_order = []
    for op in (op for op in ops_of(kind) if op.inputs[0].dtype == op.outputs[0].dtype):
        (x,), y = evaluate(op, noise)
        np.testing.assert_array_equal(np.sort(x, None), np.sort(y, None))
        in_order.append(np.array_equal(x.ravel(), y.ravel()))
    assert traits_of(kind).permutes == (not all(in_order))
    assert reference.REFERENCES[kind].exact
    assert not any(map(flops, ops_of(kind)))


@kinds_with(lambda traits: traits.commutative or (traits.elementwise and traits.family == "binary"))
def test_commutative_is_what_may_swap(kind):
    dtype = "f32" if DType.f32 in OPS[kind].operands["a"] else "s32"
    (op,), (a, b) = Case(kind, f"{dtype}:9 {dtype}:9").build().ops, noise((2, 9))
    with np.errstate(all="ignore"):
        results = [reference.evaluate(op, operands) for operands in ([a, b], [b, a])]
    assert traits_of(kind).commutative == np.array_equal(*results)


@kinds_with(lambda traits: traits.sign != "any")
def test_the_sign_holds(kind):
    is_kept = traits_of(kind).sign == "kept"
    for op in ops_of(kind):
        has_zero_point = any(op.attrs.get("zps", ())) or len(op.inputs) == 3
        if not has_zero_point and min(op.attrs.get("scales") or [1]) > 0:
            _, y = evaluate(op, lambda shape: abs(noise(shape)) if is_kept else noise(shape))
            assert (y[y > -6e4] >= 0).all()  # an empty window gives its type's lowest value


@pytest.mark.parametrize("kind", KINDS)
def test_names_and_roles_fit_the_schema(kind):
    traits, spec = traits_of(kind), OPS[kind]
    assert len(traits.roles) <= len(spec.operands)
    assert bool(traits.gradient_of) == ("Backward" in kind)
    assert traits.gradient_of in ("", *OPS)
    assert not traits.inverse or traits_of(traits.inverse).inverse == kind
    assert traits.shape_attribute in ("", *spec.attrs)
    assert bool(traits.normalizes) == ("epsilon" in spec.attrs)
    named = {"dy": "gradient", "gamma": "gain", "beta": "shift", "scales": "scale"}
    named |= {"zps": "zero_point", **{name: name for name in ("mean", "variance", "weights")}}
    for position, name in enumerate(spec.operands):
        assert traits.role(position) == named.get(name, traits.role(position))


def test_nothing_is_assumed_of_a_users_op_unless_it_says_so(monkeypatch):
    for table in (OPS, reference.REFERENCES):
        for kind in ("Plain", "Declared"):
            monkeypatch.setitem(table, kind, None)
            del table[kind]
    jaxgraph.op("Plain")(jaxgraph.ops.elementwise.unary.relu)  # whose module is ours
    jaxgraph.op("Declared", traits=Traits("elementwise", built_in=True))(lambda x: x + 1)
    plain, declared = (Case(kind, "3x7").build().ops[0] for kind in ("Plain", "Declared"))
    assert not traits_of(plain).built_in and not traits_of(declared).built_in
    assert traits_of(plain).may_reduce and not traits_of(declared).may_reduce
    assert (reduction_length(plain), reduction_length(declared)) == (7, 1)
    assert flops(plain) == math.prod(plain.inputs[0].shape)
