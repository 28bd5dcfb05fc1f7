"""`jaxgraph.jit` on several CPU devices, which only a new process can have."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
from jax import NamedSharding, P
from jax.sharding import AxisType
from jit_harness import W, X, assert_same, layer

import jaxgraph


def test_several_devices():
    folders = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    settings = {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def assert_same_and_in_the_same_place(call):
    got, want = call(jaxgraph.jit), call(jax.jit)
    assert_same(got, want)
    assert got.sharding.is_equivalent_to(want.sharding, want.ndim), (got.sharding, want.sharding)


def on_two_devices():
    same, devices = assert_same_and_in_the_same_place, jax.devices("cpu")
    same(lambda jit: jit(layer)(W, jax.device_put(X, devices[1])))
    same(lambda jit: jax.pmap(jit(layer), in_axes=(None, 0))(W, X.reshape(2, 48, 64)))
    for kind in (AxisType.Auto, AxisType.Explicit):
        on_a_mesh(jax.make_mesh((2,), ("rows",), (kind,), devices=devices))


def on_a_mesh(mesh):
    same, rows = assert_same_and_in_the_same_place, NamedSharding(mesh, P("rows"))
    x = jax.device_put(X, rows)
    by_shard = partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
    same(lambda jit: jit(layer)(W, x))
    same(lambda jit: jit(layer, in_shardings=(None, rows), out_shardings=rows)(W, x))
    same(lambda jit: jit(by_shard(layer))(W, x))
    same(lambda jit: by_shard(jit(lambda w, x: jax.lax.psum(layer(w, x), "rows") + x))(W, x))
    with jax.set_mesh(mesh):
        same(lambda jit: jit(jax.grad(lambda w, x: layer(w, x).sum()))(W, x))
        same(lambda jit: jax.grad(lambda w: jit(by_shard(layer))(w, x).sum())(jax.numpy.array(W)))


if __name__ == "__main__":
    on_two_devices()
