"""Graph ops and named constants inside a JAX function. The importer keeps each as it is.

They exist for a trace that is imported. JAX cannot transform them, and lowers them only in the
body of a loop that is left whole to XLA.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from jaxgraph.frontend.inference import infer_op
from jaxgraph.frontend.jax_import import values
from jaxgraph.graph import UNKNOWN, DType, FpMath, GraphError, Op, Shape, Tensor
from jaxgraph.ops import definition, lower_op, storage

OP, CONSTANT = core.Primitive("jaxgraph_op"), core.Primitive("jaxgraph_constant")
INPUT = core.Primitive("jaxgraph_input")
OP.multiple_results = True


def multi_op(
    kind: str, *operands: Any, dtypes: Sequence[DType] = (), **attrs: Any
) -> list[jax.Array]:
    """The results of one op. `dtypes` are theirs, by default those that the builder gives."""
    attrs = definition(kind).complete(attrs)
    try:
        return list(OP.bind(*operands, kind=kind, dtypes=tuple(dtypes), attrs=(*attrs.items(),)))
    except GraphError as error:  # its op has no id yet
        shown = ", ".join(t.type for t in _tensors(map(jax.typeof, operands)))
        raise GraphError(f"{kind}({shown}): {error.cause}") from None


def graph_op(kind: str, *operands: Any, dtype: DType | None = None, **attrs: Any) -> jax.Array:
    return multi_op(kind, *operands, dtypes=[dtype] if dtype else [], **attrs)[0]


def named_constant(name: str, array: np.ndarray[Any, Any]) -> jax.Array:
    """It becomes a constant input whose value is `array` itself, unless it is one number."""
    result: jax.Array = CONSTANT.bind(constant=_Constant(name, array))
    return result


def named_input(name: str, shape: Shape, dtype: np.dtype[Any]) -> jax.Array:
    """A further input of the graph, for a trace that learns on its way that it needs one."""
    result: jax.Array = INPUT.bind(name=name, shape=shape, dtype=dtype)
    return result


@dataclass(frozen=True, eq=False)
class _Constant:
    name: str
    array: np.ndarray[Any, Any]


def _tensors(avals: Any) -> tuple[Tensor, ...]:
    return tuple(Tensor(n, *values.tensor_type(aval)) for n, aval in enumerate(avals))


def _op(avals: Any, kind: str, dtypes: Sequence[DType], attrs: Any) -> Op:
    op = Op(0, kind, _tensors(avals), (), dict(attrs))
    outputs = (Tensor(0, t, UNKNOWN) for t in dtypes or definition(kind).default_results(op))
    return infer_op(Op(0, kind, op.inputs, tuple(outputs), op.attrs))


def _results(*avals: Any, **params: Any) -> list[Any]:
    return [jax.core.ShapedArray(t.shape, t.dtype.numpy) for t in _op(avals, **params).outputs]


def _compute(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    op = _op(map(jax.typeof, operands), **params)
    stored = [storage.to_storage(x, t.dtype) for x, t in zip(operands, op.inputs, strict=True)]
    results = zip(lower_op(op, stored, FpMath()), op.outputs, strict=True)
    return [storage.from_storage(y, t.dtype) for y, t in results]


OP.def_abstract_eval(_results)
mlir.register_lowering(OP, mlir.lower_fun(_compute, multiple_results=True))
mlir.register_lowering(CONSTANT, lambda context, *, constant: [mlir.ir_constant(constant.array)])
INPUT.def_abstract_eval(lambda *, name, shape, dtype: jax.core.ShapedArray(shape, dtype))
CONSTANT.def_abstract_eval(
    lambda *, constant: jax.core.ShapedArray(constant.array.shape, constant.array.dtype)
)
