"""The reference against values that oneDNN 3.13 computed (scripts/oracle_vectors.py)."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from op_table import OUR_OWN_KINDS

from jaxgraph import reference
from jaxgraph.compiler import compile
from jaxgraph.driver.check import check
from jaxgraph.frontend import load
from jaxgraph.ops import traits_of

with gzip.open(Path(__file__).with_name("onednn_vectors.jsonl.gz"), "rt") as lines:
    VECTORS = {vector["name"]: vector for vector in map(json.loads, lines)}
ONE_OF_EACH_KIND = {name.split("-")[0]: name for name in VECTORS if "-f32-" in name}
ONEDNN_REFUSES = {"BiasAddBackward", "Pow"}


def unpack(name):
    vector = VECTORS[name]
    graph = load(vector["graph"])

    def arrays(side):
        tensors = {graph.tensors[int(i)]: flat for i, flat in vector[side].items()}
        return {t.id: np.reshape(v, t.shape).astype(t.dtype.numpy) for t, v in tensors.items()}

    return graph, arrays("in"), arrays("out")


def assert_near(ours, theirs):
    """A fixed bound, so that the tolerances of `check` play no part. oneDNN's Log needs 4e-6."""
    assert ours.keys() == theirs.keys()
    for tensor_id, value in theirs.items():
        assert ours[tensor_id].dtype == value.dtype
        relative = 2**-7 if value.dtype.name == "bfloat16" else 1e-5
        got, want = (np.asarray(x).astype(np.float64) for x in (ours[tensor_id], value))
        np.testing.assert_allclose(got, want, rtol=relative, atol=5e-6, strict=True)


@pytest.mark.parametrize("name", VECTORS)
def test_reference_agrees_with_onednn(name):
    graph, inputs, outputs = unpack(name)
    assert_near(reference.run(graph, inputs), outputs)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND.values())
def test_compiled_program_agrees_with_onednn(name):
    graph, inputs, outputs = unpack(name)
    assert_near(compile(graph)(inputs), outputs)


@pytest.mark.parametrize("name", [name for name in VECTORS if not name.startswith("Log-")])
def test_tolerances_admit_onednn(name):
    graph, inputs, outputs = unpack(name)
    result = check(graph, inputs=inputs, program=lambda _: outputs)
    assert result.passed, result.message


def test_every_kind_that_onednn_runs_has_a_vector():
    built_in = {kind for kind in reference.REFERENCES if traits_of(kind).built_in}
    assert set(ONE_OF_EACH_KIND) == built_in - ONEDNN_REFUSES - OUR_OWN_KINDS
