"""What this machine can do, measured with jaxgraph's own kernels on small graphs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxgraph.compiler import Options
from jaxgraph.compiler.devices import find_device
from jaxgraph.driver.explain.fusion import Fusion, KernelInfo
from jaxgraph.driver.timing import Budget, measure
from jaxgraph.driver.timing.contender import Contender
from jaxgraph.frontend import Builder
from jaxgraph.graph import DType, Graph, Tensor
from jaxgraph.ops import flops, total_flops, traits_of

_PRODUCT_SIZE = {"cpu": 768, "gpu": 4096}
# Below this a probe times its dispatch; above it, no cache helps any more.
_FOOTPRINT_BYTES = {"cpu": (4 << 20, 256 << 20), "gpu": (256 << 20, 1 << 30)}
_ROW = 4096
_PROBE_MS = 200.0


@dataclass(frozen=True)
class Roofline:
    """One device's ceilings. Bandwidth depends on how much of the data fits in a cache."""

    gflops: Mapping[str, float]  # by the type that a product multiplies: f32, bf16, f16, int8
    gbytes_per_s: float
    footprint_bytes: int  # how much data the bandwidth was measured over


@dataclass(frozen=True)
class Standing:
    """Where a kernel lies under the roofline. A `fraction` of 1 is on it."""

    dtype: str
    gflops: float
    gbytes_per_s: float
    bound: str  # compute or memory
    fraction: float


def standing(fusion: Fusion, kernel: KernelInfo, ms: float, roofline: Roofline) -> Standing | None:
    if not ms:
        return None
    dtype = product_type(fusion, kernel)
    gflops, gbytes_per_s = kernel.flops / ms / 1e6, kernel.nbytes / ms / 1e6
    fraction, bound = max(
        (gflops / roofline.gflops[dtype], "compute"),
        (gbytes_per_s / roofline.gbytes_per_s, "memory"),
    )
    return Standing(dtype, gflops, gbytes_per_s, bound, fraction)


def measure_rooflines(fusion: Fusion, budget: Budget) -> dict[str, Roofline]:
    """By device. Only the types that its kernels multiply are measured."""
    ports = sum(t.nbytes for t in (*fusion.graph.inputs, *fusion.graph.outputs))
    footprint = ports + fusion.temp_bytes + fusion.handover_bytes
    types: dict[str, set[str]] = {}
    for kernel in fusion.kernels:
        device = fusion.partitions[kernel.partition].device
        types.setdefault(device, set()).add(product_type(fusion, kernel))
    probe_ms = min(_PROBE_MS, budget.ms)
    return {
        device: _measure(device, sorted(names), footprint, probe_ms)
        for device, names in types.items()
    }


def product_type(fusion: Fusion, kernel: KernelInfo) -> str:
    """The narrowest type in which the graph lets the kernel's largest product run."""
    products = [op for i in kernel.op_ids if traits_of(op := fusion.ops[i]).product]
    if not products or not kernel.flops:
        return "f32"
    graph, operands = fusion.graph, max(products, key=flops).inputs[:2]
    if all(_is_dequantized_int8(graph, tensor) for tensor in operands):
        return "int8"
    if operands[0].dtype in (DType.bf16, DType.f16):
        return operands[0].dtype.value
    return {"bf16": "bf16", "any": "bf16", "f16": "f16"}.get(graph.fpmath.mode, "f32")


def _is_dequantized_int8(graph: Graph, tensor: Tensor) -> bool:
    while (op := graph.producers.get(tensor.id)) and traits_of(op).moves:
        tensor = op.inputs[0]
    if op is None or traits_of(op).converts != "dequantize":
        return False
    return op.inputs[0].dtype in (DType.s8, DType.u8)


def _measure(engine: str, types: Sequence[str], footprint: int, probe_ms: float) -> Roofline:
    platform = find_device(engine).platform
    least, most = _FOOTPRINT_BYTES[platform]
    footprint = min(max(footprint, least), most)
    gflops = {}
    for name in types:
        graph = _product(name, _PRODUCT_SIZE[platform])
        gflops[name] = total_flops(graph.ops) / _best_ms(graph, engine, probe_ms) / 1e6
    bandwidth = max(
        sum(t.nbytes for t in (*graph.inputs, *graph.outputs))
        / _best_ms(graph, engine, probe_ms)
        / 1e6
        for graph in (_sum(footprint), _addition(footprint))
    )
    return Roofline(gflops, bandwidth, footprint)


def _best_ms(graph: Graph, engine: str, probe_ms: float) -> float:
    arrays = {t.id: np.ones(t.shape, t.dtype.numpy) for t in graph.inputs}
    bound = Contender.of(graph, arrays, Options(engine=engine, winograd=False)).bound
    return measure({"probe": bound}, Budget(probe_ms))["probe"].min_ms


def _product(dtype: str, size: int) -> Graph:
    if dtype != "int8":
        b = Builder(dtype)
        b.op("MatMul", b.input("x", [size, size]), b.constant("w", [size, size]))
        return b.build()
    b = Builder()
    x, w = b.input("x", [size, size], dtype="u8"), b.constant("w", [size, size], dtype="s8")
    b.op("MatMul", *(b.op("Dequantize", each, scales=[1.0], zps=[0]) for each in (x, w)))
    return b.build()


def _sum(nbytes: int) -> Graph:
    b = Builder()
    b.op("ReduceSum", b.input("x", [math.ceil(nbytes / 4 / _ROW), _ROW]), axes=[1])
    return b.build()


def _addition(nbytes: int) -> Graph:
    b = Builder()
    shape = [math.ceil(nbytes / 12 / _ROW), _ROW]
    b.op("Add", b.input("x", shape), b.input("y", shape))
    return b.build()
