"""A graph as the CPU's kernels see it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted, interpret, without_rounding
from jaxgraph.kernels.cpu.expr.nodes import Expr, Table, load, store
from jaxgraph.kernels.cpu.expr.quantizing import with_short_quantizers
from jaxgraph.kernels.cpu.expr.reduction import reductions
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.target.costs import Costs
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.scope import Scope
from jaxgraph.ops import reduction_length, traits_of
from jaxgraph.ops.jaxprs import jaxpr_of

_FEW_TERMS = 16  # an op may spell out a reduction of so many


@dataclass(frozen=True)
class CpuScope(Scope):
    target: Target
    winograd: bool | str
    traced: dict[Hashable, Any]  # remembers the jaxpr of each op, and its results
    reducing: dict[int, bool]  # and by op id, what `reduces` found

    @property
    def costs(self) -> Costs:
        return self.target.costs

    def kernel(self, *outputs: Tensor) -> KernelBuilder:
        return KernelBuilder(self.target, self, outputs)

    def load(self, tensor: Tensor) -> Expr:
        _require_elements(tensor)
        return load(tensor, self.order(tensor))

    def store(self, value: Expr, tensor: Tensor) -> Expr:
        _require_elements(tensor)
        if tensor.dtype.bits in (4, 64):
            raise Declined(f"it writes {tensor.dtype}")
        if tensor.dtype in (DType.bf16, DType.f16):  # the store rounds
            value = without_rounding(value, tensor.dtype)
        value = with_short_quantizers(rounded_to_8_bits(value, tensor))
        return store(value, tensor, self.order(tensor))

    def is_constant(self, expr: Expr) -> bool:
        sources = (x.source for x in expr.nodes() if x.op == "load")
        return all(isinstance(source, Table) or source.id in self.constants for source in sources)

    def reduces(self, op: Op) -> bool:
        """Whether its results hold a reduction. Declines an op that has no expression."""
        if op.id not in self.reducing:
            results = self.results(op, [self.load(t) for t in op.inputs])
            self.reducing[op.id] = bool(reductions(results))
        return self.reducing[op.id]

    def is_elementwise(self, op: Op) -> bool:
        """Declines an op that has no expression, unless its traits answer without a trace."""
        traits = traits_of(op)
        is_long = traits.form == "reduces" and traits.terms and reduction_length(op) > _FEW_TERMS
        if len(op.outputs) != 1 or (traits.built_in and (traits.product or is_long)):
            return False
        return not self.reduces(op)

    def results(self, op: Op, operands: Sequence[Expr]) -> list[Expr]:
        """Several families ask for the same ones. Only a TypeCast rounds to a 16-bit type."""
        closed = self.jaxpr(op)
        if (key := (id(closed), *operands)) not in self.traced:
            self.traced[key] = interpret(closed, operands, rounds=op.kind == "TypeCast")
        return list(self.traced[key])

    def jaxpr(self, op: Op) -> Any:
        types = [(t.dtype, t.shape, t.order) for t in (*op.inputs, *op.outputs)]
        if (key := (op.kind, repr(op.attrs), *types)) not in self.traced:
            self.traced[key] = jaxpr_of(op, self.graph.fpmath)
        return self.traced[key]


def rounded_to_8_bits(value: Expr, tensor: Tensor) -> Expr:
    """A result may stay in f32 instead of 16 bits, but an 8-bit float is too coarse for that."""
    dtype = tensor.dtype
    if not dtype.is_float or dtype.bits > 8 or value.exact_type == dtype:
        return value
    return converted(converted(value, DType.f16), dtype)  # twice, as every op does


def _require_elements(tensor: Tensor) -> None:
    if not tensor.size:
        raise Declined(f"tensor {tensor.id} is empty")
    if tensor.dtype.is_foreign and tensor.dtype is not DType.u32:
        raise Declined(f"the type {tensor.dtype} has no vector form")
