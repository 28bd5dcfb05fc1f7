"""The tiles of attention's two products."""

import itertools

from jaxgraph.kernels.cpu.attention import mask
from jaxgraph.kernels.cpu.attention.problem import Attention
from jaxgraph.kernels.cpu.attention.rows import tile_overhead
from jaxgraph.kernels.cpu.gemm.tile import cover_cycles
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import TileShape


def attention_tiles(target: Target, problem: Attention) -> tuple[float, TileShape, TileShape]:
    """The cycles of both products, and their tiles, which have the same rows."""
    (batches, rows, depth), (_, columns, keys) = problem.queries.shape, problem.values.shape
    (first, second), lanes = problem.microkernels, target.lanes
    scoring = {
        x: cover_cycles(first, lanes, x, rows, keys) * first.steps(depth) for x in first.shapes
    }
    mixing = {
        x: cover_cycles(second, lanes, x, rows, columns) * second.steps(keys) for x in second.shapes
    }
    most_rows = max(6, target.registers // 4)  # each takes two registers for its exponentials
    pairs = (
        (a, b)
        for a, b in itertools.product(scoring, mixing)
        if a.mr == b.mr <= most_rows and a.vectors % second.per_word == 0
    )
    is_masked = mask.has_a_diagonal(problem.scores)

    def cycles(pair: tuple[TileShape, TileShape]) -> float:
        return (scoring[pair[0]] + mixing[pair[1]]) * tile_overhead(
            target, pair[0], keys, is_masked
        )

    a, b = min(pairs, key=cycles)
    return batches * (scoring[a] + mixing[b]), a, b
