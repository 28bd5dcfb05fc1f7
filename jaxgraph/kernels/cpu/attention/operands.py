"""Read the operands of attention's elementwise ops. Masks are computed in place, never stored."""

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.candidate import Declined
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.ops import traits_of

_MAX_MASK_DEPTH = 24  # in ops
_MAX_MASK_NODES = 40
# These take about one instruction each, which every head may repeat.
_CHEAP_PRIMITIVES = {
    *("load", "literal", "iota", "to_float", "to_bool", "retype", "round_to"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
    *("add", "sub", "mul", "neg", "abs", "min", "max", "at_least", "at_most"),
}


class AttentionRegion(Region):
    def __init__(self, scope: CpuScope, *anchors: Op) -> None:
        super().__init__(scope, *anchors)
        self._masks: dict[int, tuple[Expr, tuple[Op, ...]] | None] = {}  # by tensor id

    def absorb(self, part: Region) -> None:
        self._ops |= part._ops
        self._repeated |= part._repeated

    def operand(self, tensor: Tensor, size: int = 0) -> Expr:
        """As `read`, but each of the kernel's many operands may take in as many ops as any."""
        part = _Operand(self)
        value = part.read(tensor, size=size)
        self.absorb(part)
        return value

    def mask(self, tensor: Tensor, size: int) -> Expr:
        """An operand of an op on `size` scores, which may be a mask."""
        if not (found := self._computed(tensor, 0)):
            return self.operand(tensor, size)
        self._ops |= {op.id: op for op in found[1]}
        self._repeated.update(op.id for op in found[1])
        return found[0]

    def _computed(self, tensor: Tensor, depth: int) -> tuple[Expr, tuple[Op, ...]] | None:
        """`tensor` and its ops, if it follows cheaply from indices and from little memory."""
        if tensor.id not in self._masks:
            try:
                self._masks[tensor.id] = self._compute(tensor, depth)
            except Declined:
                self._masks[tensor.id] = None
        return self._masks[tensor.id]

    def _compute(self, tensor: Tensor, depth: int) -> tuple[Expr, tuple[Op, ...]] | None:
        scope, op = self.scope, self.scope.graph.producers.get(tensor.id)
        if op is None or tensor.id in scope.barriers or not scope.is_free(op):
            return None
        if depth > _MAX_MASK_DEPTH or traits_of(op).form not in ("moves", "elementwise", "local"):
            return None
        part = Region(scope)

        def read(operand: Tensor) -> Expr:
            value, ops = self._computed(operand, depth + 1) or (scope.load(operand), ())
            for each in ops:
                part.add(each)
            return value

        value = part._elementwise(op, read)
        nodes = value.nodes()
        is_cheap = len(nodes) <= _MAX_MASK_NODES and all(x.op in _CHEAP_PRIMITIVES for x in nodes)
        loaded = sum(x.leaf_view.elements * x.source.dtype.bits for x in nodes if x.op == "load")
        # A constant would be stored only once, so it has to save traffic.
        most = tensor.size * tensor.dtype.bits * (1 if tensor.id in scope.constants else 2)
        is_light = loaded < most or traits_of(op).moves
        return (value, tuple(part.ops)) if is_cheap and is_light else None


class _Operand(Region):
    """Its conditions are computed as masks are, so that the live length of a cache shows."""

    def __init__(self, whole: AttentionRegion) -> None:
        super().__init__(whole.scope)
        self._whole = whole

    def read(self, tensor: Tensor, weights: bool = False, size: int = 0, depth: int = 0) -> Expr:
        found = self._whole._computed(tensor, 0) if tensor.dtype is DType.boolean else None
        if not found:
            return super().read(tensor, weights, size, depth)
        self._ops |= {op.id: op for op in found[1]}
        self._repeated.update(op.id for op in found[1])
        return found[0]
