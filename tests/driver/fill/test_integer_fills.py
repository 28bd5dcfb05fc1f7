"""Integer inputs get values that exercise what the graph does with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph
from jaxgraph import reference
from jaxgraph.driver.check import check
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.frontend import Builder
from jaxgraph.graph import DType, GraphError
from jaxgraph.ops.registry import OPS


@pytest.fixture
def custom():
    """Gives a graph of one custom op on `w`, f32[8, 20, 6], and integers `i`."""

    def make(function, shape=(64,), dtype="s32", prepare=lambda i: i, **keywords):
        jaxgraph.op("Lookup", types={"i": [DType(dtype)]}, **keywords)(lambda w, i: function(w, i))
        b = Builder()
        b.op("Lookup", b.input("w", [8, 20, 6]), prepare(b.input("i", shape, dtype)))
        return b.build()

    yield make
    del OPS["Lookup"], reference.REFERENCES["Lookup"]


def integers(graph, seed=0):
    return sample_inputs(graph, seed)[graph.find("i").id]


INDEXING = {
    "brackets": (lambda w, i: w[i], range(8)),
    "take": (lambda w, i: jnp.take(w, i, axis=1), range(20)),
    "take, clipped": (lambda w, i: jnp.take(w, i, axis=2, mode="clip"), range(6)),
    "take_along_axis": (lambda w, i: jnp.take_along_axis(w, i.reshape(8, 8, 1), 1), range(20)),
    "two axes": (lambda w, i: w[jnp.arange(64) % 8, i], range(20)),
    "the smaller of two": (lambda w, i: w[i, 0] + w[0, i], range(8)),
    "shifted": (lambda w, i: w[:, i - 1], range(1, 21)),
    "scaled": (lambda w, i: w[:, 2 * i + 1], range(10)),
    "with an offset": (lambda w, i: w[:, i[:, None] + np.arange(4)], range(17)),
    "one-hot": (lambda w, i: jax.nn.one_hot(i, 8) @ w[:, 0], range(8)),
    "one-hot, turned": (lambda w, i: (jnp.arange(20) == i[:, None]) @ w, range(20)),
    "scatter": (lambda w, i: w.at[:, i].add(1.0), range(20)),
    "segment sum": (lambda w, i: jax.ops.segment_sum(w[:, :8].reshape(64, 6), i, 5), range(5)),
    "slices": (lambda w, i: jax.vmap(lambda n: lax.dynamic_slice_in_dim(w, n, 3))(i), range(6)),
    "in a loop": (lambda w, i: lax.map(lambda n: w[n], i), range(8)),
    "switch": (lambda w, i: lax.map(lambda n: lax.switch(n, [jnp.sin] * 3, w), i), range(3)),
}


@pytest.mark.parametrize("name", INDEXING)
def test_indices_cover_their_range(custom, name):
    function, wanted = INDEXING[name]
    assert set(integers(custom(function)).tolist()) == set(wanted)


@pytest.mark.parametrize("dtype", ["u8", "s8", "s32"])
def test_indices_are_followed_through_other_ops(custom, dtype):
    graph = custom(lambda w, i: w[i], (4, 16), dtype, prepare=lambda i: i.transpose(1, 0))
    assert set(integers(graph).ravel().tolist()) == set(range(8))


def test_a_lone_start_fits_and_is_not_zero(custom):
    graph = custom(lambda w, i: lax.dynamic_update_slice(w, -w[:, :17], (0, i, 0)), shape=())
    assert {int(integers(graph, seed)) for seed in range(20)} == {1, 2, 3}


def test_a_reference_can_index_with_them(custom):
    assert check(custom(lambda w, i: w[i], reference=lambda w, i: w[i])).status == "PASSED"
    short = custom(lambda w, i: w[jnp.minimum(i, 6)], reference=lambda w, i: w[i])
    assert check(short, diagnose=False).status == "FAILED"


def test_a_reference_that_raises_is_named(custom):
    graph = custom(lambda w, i: w[i], reference=lambda w, i: w[i + 8])
    with pytest.raises(GraphError, match=r"op 0 \(Lookup\): its reference raised IndexError"):
        check(graph)


def test_lengths_in_a_custom_op_differ_and_hide_some_positions(custom):
    graph = custom(lambda w, i: w * (jnp.arange(20) < i[:, None])[..., None], shape=(8,))
    lengths = integers(graph)
    assert 0 < lengths.min() < lengths.max() < 20


def visible(queries, keys, *masks):
    """Which scores survive. A mask takes the row, the column and a maker of s32 inputs."""
    b, made = Builder(), {}
    scores = b.input("q", [3, queries, 8]) @ b.input("k", [3, 8, keys])
    row, column = (b.op("GenIndex", scores, axis=axis) for axis in (1, 2))

    def integer(name, shape=(1,)):
        return made[name] if name in made else made.setdefault(name, b.input(name, shape, "s32"))

    for mask in masks:
        scores = b.op("Select", mask(row, column, integer), scores, b.input("filler", [1]))
    y = b.op("SoftMax", scores, axis=-1)
    graph = b.build()
    return reference.run(graph, sample_inputs(graph))[y.id] > 0


def causal(row, column, _):
    return row >= column


@pytest.mark.parametrize("length", [8, 100, 512])
@pytest.mark.parametrize(
    "window",
    [
        lambda row, column, integer: column + integer("width") >= row,
        lambda row, column, integer: column >= row - integer("width"),
        lambda row, column, integer: integer("width") >= row - column,
        lambda row, column, integer: integer("width") + column >= row,
    ],
)
def test_a_sliding_window_hides_some_keys(window, length):
    seen = visible(length, length, causal, window).sum(-1)
    assert seen.min() >= 1
    assert length / 5 < seen.max() < length / 2


@pytest.mark.parametrize("queries", [1, 16])
def test_a_window_behind_a_bottom_right_mask(queries):
    def aligned(row, integer):
        return row + integer("keys") - integer("queries")

    seen = visible(
        queries,
        64,
        lambda row, column, integer: column + integer("width") >= aligned(row, integer),
        lambda row, column, integer: aligned(row, integer) >= column,
    )
    past, too_old = (np.tri(queries, 64, last - queries) for last in (64, 47))
    np.testing.assert_array_equal(seen[0], past - too_old)


def test_each_sequence_has_a_start_and_an_end_of_its_own():
    seen = visible(
        5,
        64,
        lambda _, column, integer: column >= integer("start", (3, 1, 1)),
        lambda _, column, integer: integer("end", (3, 1, 1)) >= column,
    )[:, 0]
    assert seen.any(-1).all()
    assert not seen[:, [0, -1]].any()
    assert len({row.tobytes() for row in seen}) == 3


@pytest.mark.parametrize("dtype", ["s32", "s64"])
@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_the_indices_of_a_gather_reach_each_position_and_no_other(dtype, mode):
    b = Builder()
    rows, columns = b.input("rows", [64], dtype), b.input("columns", [64], dtype)
    b.op("Gather", b.input("w", [8, 20, 6]), rows, columns, mode=mode)
    inputs = jaxgraph.sample_inputs(b.build())
    assert (set(inputs[rows.id]), set(inputs[columns.id])) == (set(range(8)), set(range(20)))
