"""A quick share of the differential test; scripts/differential.py runs any number."""

import pytest
from random_graphs import random_graph
from random_ops import RECIPES

from jaxgraph.driver.check import check, expect
from jaxgraph.driver.check.checker import VARIANTS
from jaxgraph.ops import traits_of
from jaxgraph.reference import REFERENCES


def test_the_generator_knows_every_kind():
    assert set(RECIPES) == {kind for kind in REFERENCES if traits_of(kind).built_in}


@pytest.mark.parametrize("seed", range(0, 2 * len(RECIPES), 7))
def test_fused_unfused_and_xla_agree_with_the_reference(seed):
    graph = random_graph(seed)
    expected = expect(graph, seed=seed)
    for options in ({}, *VARIANTS.values()):
        result = check(graph, expected=expected, **options)
        assert result.passed, f"{options}: {result.message}"
