"""Arrays that XLA owns and that cost nothing to make, from a kernel that does nothing."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgraph.kernels.cpu.runtime.code import FFI_TARGET, Code
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.vector.ir import IrFunction, module
from jaxgraph.kernels.step import UNWRITTEN, CodeCache

_primitive = Primitive(UNWRITTEN)  # as an `ffi_call` it would renumber the real kernels' calls
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, key, types: types)
mlir.register_lowering(
    _primitive,
    lambda context, *operands, key, types: jax.ffi.ffi_lowering(FFI_TARGET)(
        context, *operands, key=np.int64(key)
    ),
)


def unwritten(
    target: Target,
    specs: Sequence[jax.ShapeDtypeStruct],
    cache: CodeCache,
    after: Sequence[jax.Array],
) -> list[jax.Array]:
    """Arrays of any content, which come into being only `after` some others."""
    code = _idle_kernel(target)
    code.load(cache)
    types = tuple(jax.core.ShapedArray(spec.shape, spec.dtype) for spec in specs)
    return list(_primitive.bind(*after, key=code.key, types=types))


@functools.cache
def _idle_kernel(target: Target) -> Code:
    text = module([IrFunction(target.unit, "task", ["ptr", "ptr", "i64"])])
    tasks, scratch_bytes, threads = 0, 0, 1
    return Code.of(text, target, tasks, scratch_bytes, threads, threads)
