"""A convolution takes over the zeros before it, and no other padding."""

import random

import numpy as np
import pytest

from jaxgraph import Builder, reference
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.passes.context import Context
from jaxgraph.passes.padding import absorb_padding

MISSES = ["value", "crop", "batch", "between", "same", "cut"]


@pytest.mark.parametrize("miss", ["", *MISSES])
@pytest.mark.parametrize("data_format", ["NCX", "NXC"])
def test_values_stay(miss, data_format):
    b, rng = Builder(), random.Random(miss + data_format)

    def by_axis(sizes, batch=0, channels=0):
        return [batch, channels, *sizes] if data_format == "NCX" else [batch, *sizes, channels]

    def counts():
        return [rng.randint(0, 3), rng.randint(1, 2)]

    x = b.input("x", by_axis([7, 6], 2, 4))
    padded = b.op(
        "Pad",
        *([x, b.input("value", [1])] if miss == "value" else [x]),
        pads_begin=by_axis([-1, 1] if miss == "crop" else counts()),
        pads_end=by_axis(counts(), batch=int(miss == "batch")),
        pads_between=by_axis([int(miss == "between"), 0]),
    )
    pads = {"auto_pad": "SAME_UPPER"} if miss == "same" else {"pads_end": counts()}
    b.op(
        "Convolution",
        padded,
        b.input("w", [3, 2, 4, 5]),
        strides=[2, 1],
        data_format=data_format,
        **pads,
    )
    graph = b.build()
    new = absorb_padding(graph, Context(cuts=[padded.id] if miss == "cut" else []))
    assert len(new.ops) == (2 if miss else 1)
    inputs = sample_inputs(graph)
    inputs[x.id].flat[[0, -1]] = np.nan, np.inf
    np.testing.assert_equal(reference.run(new, inputs), reference.run(graph, inputs))
