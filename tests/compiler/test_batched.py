"""`max_batch`: no further compile, no leak from dead rows, and no graph that mixes samples."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer import WEIGHTS, assert_close, assert_dense, dense, noise, xla_compiles

import jaxgraph
from jaxgraph import Builder, GraphError, reference
from jaxgraph.compiler.programs.batched import bucket_sizes
from jaxgraph.frontend import shipped_cases
from jaxgraph.frontend.batching import Batching, likely_batched
from jaxgraph.ops import OPS


def test_padding_adds_less_than_half():
    for limit in (1, 2, 5, 64, 100):
        sizes = bucket_sizes(limit)
        assert sizes[-1] == limit
        assert all(min(s for s in sizes if s >= n) < 1.5 * n for n in range(1, limit + 1))


def test_no_batch_compiles_anything_further():
    program = jaxgraph.compile(dense(), WEIGHTS, max_batch=8, cache_bytes=0)
    inputs = [convert(noise(n, 8)) for n in range(1, 9) for convert in (np.array, jnp.array)]
    with xla_compiles() as compiles, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: program({"x": x})["y"], inputs * 5))
    for x, y in zip(inputs * 5, results, strict=True):
        assert_dense(y, x)
    assert not compiles
    assert program.cache_info()[:2] == (80, 6)


def transformer():
    """Its reshapes spell the batch out, fold it into rows, and move it off the first axis."""
    b = Builder()
    x, mask = b.input("x", [1, 32, 64]), b.input("mask", [1, 1, 1, 32])
    q = (x.reshape(32, 64) @ b.constant("w", [64, 64])).reshape(1, 32, 2, 32).transpose(0, 2, 1, 3)
    y = b.op("SoftMax", b.op("MatMul", q, q, transpose_b=True) + mask, axis=-1) @ q
    y = b.op("LayerNorm", y, use_affine=False, keep_stats=False)
    return b.build(y.transpose(1, 0, 2, 3), y.reshape(64, 32))


def convolutional():
    b = Builder()
    x, same = b.input("x", [2, 14, 14, 32]), {"pads_begin": [1, 1], "pads_end": [1, 1]}
    y = b.op("ReLU", b.op("Convolution", x, b.constant("w", [3, 3, 32, 32]), **same) + x)
    y = b.op("MaxPool", y, kernel=[3, 3], strides=[2, 2], **same)
    y = b.op("GroupNorm", y, groups=4, use_affine=False, keep_stats=False)
    return b.build(b.op("ReduceMean", y, axes=[1, 2]))


@pytest.mark.parametrize(
    ("build", "options"),
    [(transformer, {}), (convolutional, {"winograd": "always"}), (transformer, {"kernels": "xla"})],
)
def test_poisoned_padding_never_reaches_a_live_row(build, options, monkeypatch):
    monkeypatch.setattr("jaxgraph.compiler.programs.batched.bucket_sizes", lambda limit: [limit])
    graph = build()
    constants = {"w": noise(*graph.find("w").shape) / 16}
    program = jaxgraph.compile(graph, constants, max_batch=5, **options)
    for batch in (1, 3):
        inputs = {t.id: noise(batch, *t.shape[1:]) for t in program.inputs}
        expected = reference.run(program.batching.at(batch), inputs | program.constants)
        program.padding = 0
        clean = program(inputs)
        for program.padding in (np.nan, np.inf, -3e38):
            for tensor_id, y in program(inputs).items():
                assert_close(y, expected[tensor_id], 1e-4)
                assert np.array_equal(y, clean[tensor_id])


def test_the_poison_would_show_if_rows_did_mix(monkeypatch):
    monkeypatch.setattr("jaxgraph.frontend.batching.require_independent", lambda *_: None)
    b = Builder()
    y = b.op("SoftMax", b.input("x", [2, 4]), axis=0)
    program = jaxgraph.compile(b.build(), max_batch=6)
    program.padding = np.nan
    assert np.isnan(program({"x": noise(5, 4)})[y.id]).all()


def test_an_input_declared_with_one_row_may_serve_all():
    b = Builder()
    y = b.input("x", [1, 4]) + b.input("mask", [1, 4])
    program, x = jaxgraph.compile(b.build(), max_batch=6), noise(5, 4)
    for mask in (noise(1, 4), noise(5, 4, seed=1)):
        assert_close(program({"x": x, "mask": mask})[y.id], x + mask)
        assert_close(program.bind({"x": x, "mask": mask}).outputs()[y.id], x + mask)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((3, 8), "batch of 3 is not between 1 and"),
        ((0, 8), "batch of 0"),
        ((2, 9), "'x' has shape"),
    ],
)
def test_other_shapes_are_refused(shape, message):
    with pytest.raises(GraphError, match=message):
        jaxgraph.compile(dense(), WEIGHTS, max_batch=2, kernels="xla")({"x": noise(*shape)})


def batch_norm(b, x):
    statistics = (b.constant(name, [6]) for name in ("mean", "variance"))
    return b.op("BatchNormForwardTraining", x, *statistics, epsilon=1e-5)


MIXERS = [
    ("SoftMax", lambda b, x: b.op("SoftMax", x, axis=0)),
    ("ReduceMax", lambda b, x: b.op("ReduceMax", x, axes=[0], keep_dims=True)),
    ("MatMul", lambda b, x: b.op("MatMul", x, x, transpose_b=True)),
    ("MatMul", lambda b, x: b.op("MatMul", x, x, transpose_a=True)),
    ("MatMul", lambda b, x: b.constant("w", [4, 4]) @ x),
    ("Concat", lambda b, x: b.op("Concat", x, x, axis=0)),
    ("StaticReshape", lambda b, x: x.transpose(1, 0).reshape(24)),
    ("BatchNormForwardTraining", batch_norm),
    ("MaxPool", lambda b, x: b.op("MaxPool", x.transpose(1, 0).reshape(6, 4, 1), kernel=[3],
                                  pads_begin=[1], pads_end=[1])),
    ("Convolution", lambda b, x: b.op("Convolution", x.transpose(1, 0).reshape(6, 4, 1),
                                      b.constant("w", [3, 1, 1]), pads_begin=[1], pads_end=[1])),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "mix"), MIXERS)
def test_an_op_that_mixes_samples_is_refused_by_name(kind, mix):
    b = Builder()
    mix(b, abs(b.input("x", [4, 6])))
    with pytest.raises(GraphError, match=rf"op \d \({kind}\): it (mixes|cannot take a batch)"):
        jaxgraph.compile(b.build(), max_batch=4, batched=["x"])


@pytest.mark.parametrize(
    ("function", "mixes"),
    [
        (lambda x: jnp.cumsum(x, 1)[:, ::-1], False),
        (lambda x: jnp.sort(jnp.roll(x, 1, 1), 1), False),
        (lambda x: jax.checkpoint(jnp.tanh)(x), False),
        (lambda x: jax.checkpoint(jnp.flipud)(x), True),
        (lambda x: jnp.cumsum(x, 0), True),
        (lambda x: x[::-1], True),
        (lambda x: jnp.roll(x, 1, 0), True),
        (lambda x: x - x[:1], True),
        (lambda x: x / len(x), True),
        (lambda x: x[jnp.argmax(x, 1) % 2], True),
        (lambda x: x.reshape(6, -1).T, True),
        (lambda x: jnp.fft.fft(x, axis=0).real, True),
    ],
)
def test_a_users_op_is_judged_by_what_it_does(function, mixes, monkeypatch):
    monkeypatch.setitem(OPS, "Mine", None), monkeypatch.delitem(OPS, "Mine")
    jaxgraph.ops.registry.op("Mine", built_in=False)(function)
    b = Builder()
    b.op("Mine", b.input("x", [4, 6]))
    if mixes:
        with pytest.raises(GraphError, match=r"\(Mine\): it (may mix|mixes)"):
            Batching.of(b.build(), [0])
    else:
        assert Batching.of(b.build(), [0]).outputs == {1: 0}


@pytest.mark.parametrize("name", shipped_cases())
def test_every_shipped_case_can_be_batched(name):
    graph = jaxgraph.load(name)
    batching = Batching.of(graph, likely_batched(graph, graph.tensors))
    assert batching.outputs == {t.id: 0 for t in graph.outputs}
