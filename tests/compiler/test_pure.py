"""`to_jax` under JAX's transformations, and the library as a guest in a process."""

import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer import BIAS, WEIGHTS, W, assert_close, assert_dense, dense, noise

import jaxgraph
from jaxgraph import Builder, GraphError, reference


def layer(x):
    return jaxgraph.to_jax(dense())({"x": x, **WEIGHTS})["y"]


def test_jit_and_vmap():
    xs = noise(3, 5, 8)
    assert_dense(jax.jit(layer)(xs[0]), xs[0])
    assert_dense(jax.jit(jax.vmap(layer))(xs), xs)


def test_grad_of_a_layer():
    x = noise(4, 8)
    assert_close(jax.grad(lambda x: layer(x).sum())(x), (x @ W + BIAS > 0) @ W.T)


def mixed_graph():
    b = Builder()
    x, w = b.input("x", [2, 6, 6, 4]), b.input("w", [3, 3, 4, 8])
    y = b.op("GELU", b.op("Convolution", x, w))
    y = b.op("MaxPool", y, kernel=[2, 2], strides=[2, 2]).reshape(2, 4, 8)
    y = b.op("LayerNorm", y, use_affine=False, keep_stats=False)
    weights = b.op("SoftMax", b.op("MatMul", y, y, transpose_b=True), axis=-1)
    return b.build(b.op("ReduceSum", b.op("Tanh", weights @ y) * y, axes=[1, 2]).named("y"))


def test_grad_agrees_with_differences_of_the_reference():
    graph = mixed_graph()
    x, w, direction = noise(2, 6, 6, 4), noise(3, 3, 4, 8) / 6, noise(3, 3, 4, 8, seed=1)
    function = jaxgraph.to_jax(graph)
    gradient = jax.jit(jax.grad(lambda w: function({"x": x, "w": w})["y"].sum()))(w)
    up, down = (
        reference.walk(graph, {0: x, 1: w + step * direction}, reference.evaluate)
        .popitem()[1]
        .sum()
        for step in (1e-4, -1e-4)
    )
    assert np.vdot(gradient, direction) == pytest.approx((up - down) / 2e-4, rel=5e-3)


def test_export_round_trip():
    function, inputs = jaxgraph.to_jax(dense()), {"x": noise(4, 8), **WEIGHTS}
    exported = jax.export.export(jax.jit(function), platforms=["cpu", "cuda"])(inputs)
    assert "custom_call" not in exported.mlir_module()
    assert_dense(exported.call(inputs)["y"], inputs["x"])


def test_export_needs_fixed_shapes():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    with pytest.raises(GraphError, match="sequence of integers"):
        jax.export.export(jax.jit(layer))(spec)


def test_s64_goes_through_if_it_is_not_traced():
    b = Builder("s64")
    y = b.input("x", [2, 1]).reshape(2)
    function, values = jaxgraph.to_jax(b.build()), np.array([[2**40], [-3]])
    assert np.asarray(function({"x": values})[y.id]).tolist() == [2**40, -3]
    with pytest.raises(GraphError, match="JAX cuts int64"):
        jax.jit(function)({"x": values})


def maps_large_blocks():
    """Whether glibc does, as it does at first. Freeing this block would itself change that."""
    if platform.libc_ver()[0] != "glibc":
        return None
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.POINTER(ctypes.c_size_t)
    return bool(malloc(24 << 20)[-1] & 2)  # a flag in the block's header


def in_a_fresh_process():
    """With four devices, which a process can only ask for at its start."""
    import logging
    import warnings

    def state():
        levels = logging.root.level, list(logging.root.handlers)
        return (
            dict(jax.config.values),
            dict(os.environ),
            np.geterr(),
            levels,
            list(warnings.filters),
            maps_large_blocks(),
        )

    jnp.ones(1).block_until_ready()
    before, graph = state(), mixed_graph()
    inputs = {"x": noise(2, 6, 6, 4), "w": noise(3, 3, 4, 8) / 6}
    expected = jaxgraph.compile(graph, disk_cache=True)(inputs)["y"]
    assert jaxgraph.bench(dense(), runs=1).status == "PASSED"
    assert state() == before

    function, specs = jax.jit(jaxgraph.to_jax(graph)), jax.sharding.PartitionSpec
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
        x = jax.device_put(inputs["x"], jax.NamedSharding(mesh, specs("data")))
        w = jax.device_put(inputs["w"], jax.NamedSharding(mesh, specs(None, None, None, "model")))
        y = function({"x": x, "w": w})["y"]
        assert_close(y, expected, 1e-4)
        assert len(y.sharding.device_set) == 4
        with jax.set_mesh(mesh):
            assert_close(function({"x": x, "w": w})["y"], expected, 1e-4)
            jax.jit(jax.grad(lambda w, x: function({"x": x, "w": w})["y"].sum()))(w, x)
    assert_close(jaxgraph.compile(graph, kernels="xla")({"x": x, "w": w})["y"], expected, 1e-4)


def test_sharding_works_and_no_setting_of_the_process_changes():
    changes = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    paths = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")]
    changes["PYTHONPATH"] = os.pathsep.join(paths)
    defaults = {name: x for name, x in os.environ.items() if not name.startswith("MALLOC_")}
    subprocess.run([sys.executable, __file__], env=defaults | changes, check=True)


def test_importing_changes_no_setting():
    script = (
        "import jax, os; before = dict(jax.config.values), dict(os.environ);"
        "import jaxgraph; [getattr(jaxgraph, name) for name in jaxgraph.__all__];"
        "assert all(jax.config.values[k] == v for k, v in before[0].items());"
        "assert before[1] == dict(os.environ)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


if __name__ == "__main__":
    in_a_fresh_process()
