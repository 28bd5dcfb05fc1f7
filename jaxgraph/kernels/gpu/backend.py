"""A GPU's candidates. Their cost is the bytes of an operand, which set a tensor core's rate."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxgraph.graph import Op
from jaxgraph.kernels.candidate import Candidate, Loser, offers, xla_candidate
from jaxgraph.kernels.gpu.attention import cudnn_attention
from jaxgraph.kernels.gpu.convolution import cudnn_weights_order, half_convolution
from jaxgraph.kernels.gpu.quantized import quantized_product, shielded_product
from jaxgraph.kernels.gpu.scope import GpuScope
from jaxgraph.kernels.scope import Scope
from jaxgraph.kernels.step import CodeCache, Joining, Step
from jaxgraph.ops import traits_of

Route = Callable[[GpuScope, Op], Iterable[Candidate]]

_ROUTES: Mapping[str, Sequence[Route]] = {
    "MatMul": (quantized_product, cudnn_attention),
    "Convolution": (half_convolution, quantized_product),
}


class GpuBackend:
    identity = None  # its choices also depend on the card and on cuDNN
    has_free_buffers = False
    distrusts_its_costs = False  # XLA times the libraries' algorithms itself

    def __init__(self, device: Any, use_libraries: bool) -> None:
        self._device, self._use_libraries = device, use_libraries
        self._refusals: dict[str, str] = {}

    def anchors(self, scope: Scope, ops: Sequence[Op]) -> Iterable[Op]:
        return [op for op in ops if traits_of(op).product]

    def candidates(self, scope: Scope, op: Op) -> Iterator[Candidate | Loser]:
        card = GpuScope(**vars(scope), device=self._device, refusals=self._refusals)
        orders = {op.inputs[1].id: cudnn_weights_order(op)} if op.kind == "Convolution" else {}
        if self._use_libraries and all(t.size for t in op.inputs):
            for route in _ROUTES.get(op.kind, ()):
                for each in offers(route.__name__, partial(route, card, op)):
                    yield replace(each, orders=orders) if isinstance(each, Candidate) else each
        yield xla_candidate(orders, partial(shielded_product, card, op))

    def buffers(
        self, specs: Sequence[jax.ShapeDtypeStruct], cache: CodeCache, after: Sequence[jax.Array]
    ) -> list[jax.Array]:
        return [jnp.zeros(spec.shape, spec.dtype) for spec in specs]

    def with_arena(
        self, steps: Sequence[Step], kept: Collection[int], joining: Joining | None = None
    ) -> Sequence[Step]:
        return steps

    def compiling_ahead(self, cache: CodeCache) -> AbstractContextManager[None]:
        return nullcontext()

    def loading_later(self, cache: CodeCache) -> AbstractContextManager[None]:
        return nullcontext()

    def poisoning(self) -> AbstractContextManager[None]:
        return nullcontext()
