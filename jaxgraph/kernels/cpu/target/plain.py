"""What all targets have in common: the f32 micro-kernel, and twins that serve several."""

import itertools
from functools import partial

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.target.costs import Costs
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel, TileShape
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import IrValue, VectorUnit
from jaxgraph.kernels.cpu.vector.pointer import Pointer


def plain_microkernel(unit: VectorUnit, costs: Costs) -> MicroKernel:
    # Sums must fit beside one side's operands and one of the other's. Rows need addresses too.
    sizes = itertools.product(range(1, 13), range(1, 9))
    shapes = [TileShape(mr, n) for mr, n in sizes if mr * n + min(mr, n) + 1 <= unit.registers]
    cycles = partial(step_cycles, costs, unit.lanes)
    return MicroKernel("", DType.f32, DType.f32, 1, add_product, shapes, cycles)


def step_cycles(costs: Costs, lanes: int, tile: TileShape) -> float:
    """The multiplies, the loads, a sum's latency or the weights' trip from L2, and the loop."""
    loads, weight_bytes = tile.mr + tile.vectors, 4 * lanes * tile.vectors
    bound = max(
        tile.mr * tile.vectors / costs.multiplies,
        loads / costs.loads,
        costs.multiply_latency,
        weight_bytes / costs.l2_bytes,
    )
    return bound + 0.05 * (loads + 4) + 0.3 * (tile.mr > costs.address_registers)


def add_product(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    return fn.fma(left, right, total)


def permuted_in_memory(picks: IrValue, *vectors: IrValue) -> IrValue:
    count = len(vectors) * picks.lanes
    memory = Pointer(picks.k.stack(f"[{count} x float]"), DType.f32)
    for n, vector in enumerate(vectors):
        (memory + n * picks.lanes).store(vector)
    return memory.gather(picks & count - 1, None)
