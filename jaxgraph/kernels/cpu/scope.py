"""A graph as the CPU's kernels see it."""

import itertools
from collections.abc import Container
from functools import partial
from typing import Any

import jax

from jaxgraph.graph import DType, Graph, Op, Order, Tensor
from jaxgraph.kernels.cpu.expr.from_jaxpr import converted, interpret, without_rounding
from jaxgraph.kernels.cpu.expr.nodes import Expr, Table, load, store
from jaxgraph.kernels.cpu.kernel import KernelBuilder
from jaxgraph.kernels.cpu.target.host import Target
from jaxgraph.kernels.declined import Declined
from jaxgraph.ops import lower_op, storage


class Scope:
    """A graph as kernels see it: what is constant, what must reach memory, and what is taken."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        orders: dict[int, Order],
        constants: Container[int],
        barriers: Container[int],
        winograd: bool | str,
    ) -> None:
        self.graph, self.target, self.orders, self.winograd = graph, target, orders, winograd
        self.constants, self.barriers = constants, barriers
        self.tensors = dict(graph.tensors)
        self.positions = {op.id: n for n, op in enumerate(graph.ops)}
        self.taken: set[int] = set()  # ops that no further kernel may cover
        self.covered: set[int] = set()  # those, and the cheap ones that kernels repeat
        self.wanted = {t.id for t in graph.outputs}  # and what the kernels so far read
        self._jaxprs: dict[str, Any] = {}
        self._fresh_ids = itertools.count(min(-1, min(self.tensors, default=0) - 1), -1)

    def fresh(self, dtype: DType, *shape: int, order: Order = ()) -> Tensor:
        """A tensor that passes between two kernels and is no part of the graph."""
        tensor = Tensor(next(self._fresh_ids), dtype, shape)
        self.tensors[tensor.id], self.orders[tensor.id] = tensor, order or tuple(range(len(shape)))
        return tensor

    def kernel(self, *outputs: Tensor) -> KernelBuilder:
        return KernelBuilder(self.target, self.tensors, self.orders, outputs)

    def load(self, tensor: Tensor) -> Expr:
        _require_elements(tensor)
        return load(tensor, self.orders[tensor.id])

    def store(self, value: Expr, tensor: Tensor) -> Expr:
        _require_elements(tensor)
        if tensor.dtype.bits in (4, 64):
            raise Declined(f"it writes {tensor.dtype}")
        if tensor.dtype in (DType.bf16, DType.f16):  # the store rounds
            value = without_rounding(value, tensor.dtype)
        return store(rounded_to_8_bits(value, tensor), tensor, self.orders[tensor.id])

    def is_constant(self, expr: Expr) -> bool:
        sources = (x.payload for x in expr.nodes() if x.op == "load")
        return all(isinstance(source, Table) or source.id in self.constants for source in sources)

    def is_needed(self, op: Op) -> bool:
        """Whether anything reads a result of `op` from memory."""
        readers = (reader for t in op.outputs for reader in self.graph.consumers[t.id])
        return any(t.id in self.wanted for t in op.outputs) or any(
            x.id not in self.covered for x in readers
        )

    def must_write(self, tensor_id: int) -> bool:
        """Whether the tensor has to reach memory, even if a kernel covers all of its readers."""
        return tensor_id in self.barriers or tensor_id in self.wanted

    def only_reader(self, tensor: Tensor) -> Op | None:
        """The one op that needs `tensor`, if it may be fused with the op that writes it."""
        readers = self.graph.consumers[tensor.id]
        free = not self.must_write(tensor.id) and len(readers) == 1
        return readers[0] if free and readers[0].id not in self.taken else None

    def alone(self, op: Op) -> list[Expr]:
        """The results of `op` on its bare inputs."""
        return interpret(self.jaxpr(op), [self.load(t) for t in op.inputs])

    def jaxpr(self, op: Op) -> Any:
        types = [(t.dtype, t.shape, t.order) for t in (*op.inputs, *op.outputs)]
        if (key := repr((op.kind, op.attrs, types))) not in self._jaxprs:
            lower = partial(lower_op, op, fpmath=self.graph.fpmath)
            self._jaxprs[key] = jax.make_jaxpr(lower)([storage.spec(t) for t in op.inputs])
        return self._jaxprs[key]


def rounded_to_8_bits(value: Expr, tensor: Tensor) -> Expr:
    """A result may stay in f32 instead of 16 bits, but an 8-bit float is too coarse for that."""
    dtype = tensor.dtype
    if not dtype.is_float or dtype.bits > 8 or value.exact_type == dtype:
        return value
    return converted(converted(value, DType.f16), dtype)  # twice, as every op does


def _require_elements(tensor: Tensor) -> None:
    if not tensor.size:
        raise Declined(f"tensor {tensor.id} is empty")
