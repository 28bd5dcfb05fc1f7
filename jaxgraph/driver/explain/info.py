"""Describe partitions and the compiler's events as plain data, in oneDNN's terms."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from jaxgraph.compiler import Partition
from jaxgraph.compiler.devices import engine_name
from jaxgraph.compiler.events import Event
from jaxgraph.compiler.partitions.transfers import Transfer
from jaxgraph.graph import FpMath, Graph, Op, Tensor, dense_strides
from jaxgraph.kernels.step import Step, with_inner
from jaxgraph.ops import flops, traits_of

_QUANTIZED_FAMILIES = {"convolution", "convtranspose", "matmul", "unary", "pooling"}


@dataclass(frozen=True)
class OpInfo:
    name: str
    data_format: str
    weights_format: str


@dataclass(frozen=True)
class EventInfo:
    """What a verbose line says."""

    event: str
    ms: float
    engine: str
    partition_id: int
    kind: str
    ops: tuple[OpInfo, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    fpmath: FpMath
    impl: str


def describe(event: Event) -> EventInfo:
    if event.transfer:
        return _describe_transfer(event.transfer, event.ms)
    partition, graph = event.partition, subgraph(event.partition)
    cache = "compiled_partition_cache_hit" if event.cache_hit else "cache_miss"
    return EventInfo(
        event="exec" if event.kind == "exec" else f"compile:{cache}",
        ms=event.ms,
        engine=engine_name(partition.device).removesuffix(":0"),
        partition_id=partition.id,
        kind=partition_kind(graph.ops),
        ops=_written_ops(graph.ops),
        inputs=graph.inputs,
        outputs=graph.outputs,
        fpmath=partition.fpmath,
        impl=implementation_names([partition]),
    )


def _written_ops(ops: Sequence[Op]) -> tuple[OpInfo, ...]:
    """The user's ops whose work `ops` do, once each."""
    found: dict[int, OpInfo] = {}
    for op in ops:
        for origin in op.stands_for:
            attrs = op.attrs if op.kind == origin.kind else {}
            if attrs or origin.id not in found:
                formats = attrs.get("data_format", ""), attrs.get("weights_format", "")
                found[origin.id] = OpInfo(origin.name or f"{origin.kind}_{origin.id}", *formats)
    return tuple(found.values())


def _describe_transfer(transfer: Transfer, ms: float) -> EventInfo:
    reader, tensor = transfer.reader, transfer.tensor
    tensors = (replace(tensor, strides=dense_strides(tensor.shape, reader.orders[tensor.id])),)
    return EventInfo(
        event="transfer",
        ms=ms,
        engine=f"{transfer.source}->{transfer.target}",
        partition_id=reader.id,
        kind="transfer",
        ops=(),
        inputs=tensors,
        outputs=tensors,
        fpmath=reader.fpmath,
        impl="copy",
    )


def implementation_names(partitions: Iterable[Partition], fallbacks: Collection[Step] = ()) -> str:
    """The names of the implementations that run, once each, in order."""
    steps = with_inner(step for each in partitions for step in each.steps)
    names = (f"{step.impl}_fallback" if step in fallbacks else step.impl for step in steps)
    return "+".join(dict.fromkeys(names))


def fallback_notes(fallbacks: Iterable[Step]) -> list[str]:
    return [
        f"on these inputs, ops {step.ops[0].id} to {step.ops[-1].id} run one by one, and not in "
        f"{step.impl}"
        for step in fallbacks
    ]


def subgraph(partition: Partition) -> Graph:
    """A partition's ops as a graph of their own, with the strides that its ports really have."""
    made = {t.id for op in partition.ops for t in op.outputs}
    read = {t.id: t for op in partition.ops for t in op.inputs if t.id not in made}

    def laid_out(tensor: Tensor) -> Tensor:
        order = partition.orders.get(tensor.id, tensor.order)
        return replace(tensor, strides=dense_strides(tensor.shape, order))

    inputs = tuple(laid_out(t) for t in read.values())
    outputs = tuple(laid_out(t) for t in partition.outputs if t.id in made)
    ports = {t.id: t for t in (*inputs, *outputs)}
    ops = tuple(
        replace(
            op,
            inputs=tuple(ports.get(t.id, t) for t in op.inputs),
            outputs=tuple(ports.get(t.id, t) for t in op.outputs),
        )
        for op in partition.ops
    )
    return Graph(ops, inputs, outputs, partition.fpmath)


def partition_kind(ops: Sequence[Op]) -> str:
    """oneDNN's name for a partition: attention's, or one after its heaviest op."""
    computing = [op for op in ops if not traits_of(op).is_quantization]
    if _is_attention(ops):
        return "quantized_sdp" if len(computing) < len(ops) else "sdp"
    family = _family(max(computing or ops, key=flops, default=None))
    if len(computing) < len(ops):
        family = f"quantized_{family}" if family in _QUANTIZED_FAMILIES else "misc_quantized"
    return f"{family}_post_ops"


def _is_attention(ops: Sequence[Op]) -> bool:
    """Whether a MatMul leads to a SoftMax, or to its gradient, and that to another MatMul."""
    chain = ("MatMul", "SoftMax", "MatMul")
    progress: dict[int, int] = {}  # how many links of the chain lie behind each tensor
    for op in ops:
        links = max((progress.get(t.id, 0) for t in op.inputs), default=0)
        links += op.kind.startswith(chain[links])
        if links == len(chain):
            return True
        progress |= {t.id: links for t in op.outputs}
    return False


def _family(op: Op | None) -> str:
    traits = traits_of(op or "")
    if traits.family == "convolution" and traits.gradient_of:
        return "convolution_backward"
    if traits.family == "softmax" or (traits.family == "unary" and traits.gradient_of):
        return "misc"
    return traits.family
