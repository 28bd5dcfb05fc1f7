"""Every row of the op table, compiled and compared with the NumPy reference."""

import jax
import numpy as np
import pytest
from op_table import CASES, OUR_OWN_KINDS

from jaxgraph import compiler, frontend
from jaxgraph.driver.check import check
from jaxgraph.graph import serialize
from jaxgraph.ops import OPS

BUILT_IN = {kind: spec for kind, spec in OPS.items() if spec.traits.built_in}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_op_matches_reference(case):
    graph = case.build()
    assert frontend.load(serialize.to_dict(graph)) == graph
    result = check(graph)
    has_data = all(tensor.size for tensor in graph.inputs)
    assert result.status == "PASSED" if has_data else result.passed, result.message


def test_every_kind_and_attribute_has_a_row():
    assert len(BUILT_IN.keys() - OUR_OWN_KINDS) + len(["End", "Wildcard"]) == 88
    for kind, spec in BUILT_IN.items():
        rows = [case for case in CASES if case.kind == kind]
        assert rows, kind
        assert {name for case in rows for name in case.attrs} == set(spec.attrs), kind


@pytest.mark.parametrize("case", {case.kind: case for case in reversed(CASES)}.values(), ids=str)
def test_op_takes_grad_vmap_and_export(case):
    graph = case.build()
    function = compiler.to_jax(graph)
    floats, others = {}, {}
    for t in graph.inputs:
        if t.dtype.is_float:
            floats[t.id] = jax.ShapeDtypeStruct((2, *t.shape), t.dtype.numpy)
        else:
            others[t.id] = np.ones(t.shape, t.dtype.numpy)

    def loss(floats, _):
        return sum(y.astype("float32").sum() for y in function(floats | others).values())

    batched = jax.jit(jax.vmap(jax.value_and_grad(loss)))
    exported = jax.export.export(batched, platforms=["cpu", "cuda"])(floats, np.ones(2, "float32"))
    assert [out.shape for out in exported.out_avals] == [(2,), *(x.shape for x in floats.values())]
