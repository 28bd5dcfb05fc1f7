"""Moving values between the lanes of vectors."""

from collections.abc import Callable, Sequence

from jaxgraph.kernels.cpu.vector.ir import IrFunction, IrValue


def transposed(k: IrFunction, vectors: Sequence[IrValue]) -> list[IrValue]:
    """Transpose a square of vectors, by swapping ever larger blocks across the diagonal."""
    rows, size = list(vectors), 1
    while size < k.lanes:
        for n in (n for n in range(k.lanes) if not n & size):
            rows[n], rows[n + size] = swap_blocks(k, rows[n], rows[n + size], size)
        size *= 2
    return rows


def picked(vectors: Sequence[IrValue], picks: IrValue) -> IrValue:
    """Each lane takes the float that its pick names, counting through all of `vectors`."""
    k, result = picks.k, vectors[0]
    for n in range(0, len(vectors), k.unit.permute_sources):
        part = k.unit.permute(picks, *vectors[n : n + k.unit.permute_sources])
        result = k.select(picks >= n * k.lanes, part, result) if n else part
    return result


def lane_totals(
    k: IrFunction,
    vectors: Sequence[IrValue],
    combine: Callable[[IrValue, IrValue], IrValue] = IrValue.__add__,
) -> IrValue:
    """From a square of vectors, one whose lanes hold their totals."""
    size = 1
    while size < k.lanes:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, size = [combine(*swap_blocks(k, *pair, size)) for pair in pairs], size * 2
    return vectors[0]


def swap_blocks(
    k: IrFunction, upper: IrValue, lower: IrValue, size: int
) -> tuple[IrValue, IrValue]:
    picks = [lane + (k.lanes - size) * bool(lane & size) for lane in range(k.lanes)]
    return k.shuffle(upper, lower, picks), k.shuffle(upper, lower, [pick + size for pick in picks])


def joined(vectors: Sequence[IrValue]) -> IrValue:
    """A power of two of vectors, end to end."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [x.k.shuffle(x, y, range(2 * x.lanes)) for x, y in pairs]
    return vectors[0]
