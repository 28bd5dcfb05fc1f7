"""`max_batch` for a model with an open first axis."""

import numpy as np
import pytest
from onnx_models import encoder, model, pooled, tokens

import jaxgraph
from jaxgraph import GraphError


def test_token_ids_and_masks_are_padded_alike():
    made = encoder()
    del made.graph.output[1]  # the size of the batch, which padding would change
    program = jaxgraph.compile(jaxgraph.load(made, dims={"length": 5}), max_batch=6)
    assert program.batching.inputs == (0, 1)
    for batch in (1, 5, 6):
        feed = tokens(batch, 5, batch)
        np.testing.assert_allclose(program(feed)["pooled"], pooled(feed), atol=1e-4)
    assert program.cache_info().misses == len(program.sizes)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Softmax<axis=0>(x)", "mixes the samples"),
        (
            "n = Shape<end=1>(x)  real = Cast<to=1>(n)  y = Div(x, real)",
            "depends on the batch size",
        ),
        ("n = Shape(x)  real = Cast<to=1>(n)  y = Mul(x, real)", "depend on the batch size"),
    ],
)
def test_a_model_that_padding_would_change_is_refused(body, message):
    graph = jaxgraph.load(model(f"g (float[batch, 2] x) => (float[batch, 2] y) {{ {body} }}"))
    with pytest.raises(GraphError, match=message):
        jaxgraph.compile(graph, max_batch=4)


@pytest.mark.parametrize(
    ("axes", "message"), [((2, 3), "batch is fixed"), (("n", "m"), "no size: m")]
)
def test_the_batch_must_be_the_only_open_axis(axes, message):
    with pytest.raises(GraphError, match=message):
        jaxgraph.compile(jaxgraph.load(encoder(*axes)), max_batch=4)
