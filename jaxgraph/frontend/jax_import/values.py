"""How JAX's values appear in a graph: a PRNG key as its words, and int64 as word pairs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.graph import DType, Shape
from jaxgraph.graph.dtypes import BY_NUMPY
from jaxgraph.ops import storage


def _is_key(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jax.dtypes.prng_key))


def is_tensor(aval: Any) -> bool:
    """False for refs, tokens, exotic types, symbolic shapes, and arrays that lie on a mesh."""
    if not isinstance(aval, jax.core.ShapedArray) or not aval.sharding.mesh.empty:
        return False
    is_static = all(isinstance(size, int | np.integer) for size in aval.shape)
    return is_static and (_is_key(aval) or aval.dtype in BY_NUMPY)


def read_equations(jaxpr: Any) -> list[Any]:
    """Those with an effect or a reader. Autodiff leaves unread zeros of a type that has no bits."""
    read = {id(x) for equation in jaxpr.eqns for x in equation.invars}
    read.update(map(id, jaxpr.outvars))
    return [e for e in jaxpr.eqns if e.effects or not read.isdisjoint(map(id, e.outvars))]


def has_tensors_alone(closed: Any) -> bool:
    """Whether a graph can hold all values of a jaxpr, with those of the jaxprs inside it."""
    jaxpr = getattr(closed, "jaxpr", closed)
    made = (variable for equation in read_equations(jaxpr) for variable in equation.outvars)
    avals = {variable.aval for variable in (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars, *made)}
    return all(map(is_tensor, avals))


def tensor_type(aval: Any) -> tuple[DType, Shape]:
    if _is_key(aval):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return BY_NUMPY[aval.dtype], tuple(map(int, aval.shape))


def logical(value: Any, aval: Any) -> Any:
    """A JAX value as the graph's callers give it."""
    return jax.random.key_data(value) if _is_key(aval) else value


def from_logical(array: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(array, dtype=aval.dtype) if _is_key(aval) else array


def stored(value: Any, aval: Any) -> Any:
    """A JAX value as the graph's ops take it."""
    if _is_key(aval):
        return jax.random.key_data(value)
    return storage.to_storage(value, BY_NUMPY[aval.dtype])


def restored(array: Any, aval: Any) -> Any:
    """The reverse of `stored`."""
    if _is_key(aval):
        return from_logical(array, aval)
    return storage.from_storage(array, BY_NUMPY[aval.dtype])
