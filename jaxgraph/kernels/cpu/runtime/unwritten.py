"""Arrays that XLA owns and that cost nothing to make, from a kernel that does nothing."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgraph.kernels.cpu.runtime.code import FFI_TARGET, Code, Emit, ffi_is_known
from jaxgraph.kernels.cpu.target.host import Target, host
from jaxgraph.kernels.cpu.vector.ir import IrFunction, module

NAME = "unwritten"  # of its instruction. As an `ffi_call` it would renumber the real kernels'

_primitive = Primitive(NAME)
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, key, types: types)
mlir.register_lowering(
    _primitive,
    lambda context, *operands, key, types: jax.ffi.ffi_lowering(FFI_TARGET)(
        context, *operands, key=np.int64(key)
    ),
)


def is_free() -> bool:
    """Where there are no generated kernels, the arrays are filled with zeros instead."""
    return host() is not None and ffi_is_known()


def unwritten(
    specs: Sequence[jax.ShapeDtypeStruct], emit: Emit, after: Sequence[jax.Array] = ()
) -> list[jax.Array]:
    """Arrays of any content, which come into being only `after` some others."""
    if not (is_free() and (target := host())):
        return [jnp.zeros(spec.shape, spec.dtype) for spec in specs]
    code = _idle_kernel(target)
    code.load(emit)
    types = tuple(jax.core.ShapedArray(spec.shape, spec.dtype) for spec in specs)
    return list(_primitive.bind(*after, key=code.key, types=types))


@functools.cache
def _idle_kernel(target: Target) -> Code:
    text = module([IrFunction(target, "task", ["ptr", "ptr", "i64"])])
    tasks, scratch_bytes, threads, result_bytes = 0, 0, 1, 0
    return Code.of(text, target, tasks, scratch_bytes, threads, result_bytes)
