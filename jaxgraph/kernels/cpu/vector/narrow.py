"""Arithmetic on the bytes and 16-bit halves of a vector of words."""

from collections.abc import Callable

from jaxgraph.kernels.cpu.vector.ir import IrFunction, IrValue

Binary = Callable[[IrValue, IrValue], IrValue]


def halves(words: IrValue) -> IrValue:
    return words.bitcast(f"<{2 * words.lanes} x i16>")


def bytes_of(words: IrValue) -> IrValue:
    return words.bitcast(f"<{4 * words.lanes} x i8>")


def on_halves(intrinsic: str) -> Binary:
    return lambda x, y: x.k.intrinsic(intrinsic, halves(x), halves(y)).bitcast(x.type)


def on_bytes(intrinsic: str) -> Binary:
    return lambda x, y: x.k.intrinsic(intrinsic, bytes_of(x), bytes_of(y)).bitcast(x.type)


def halved_bytes(words: IrValue) -> IrValue:
    """Unsigned, and rounded up."""
    wide = bytes_of(words).cast("zext", "i16")
    return (wide + 1 >> 1).cast("trunc", "i8").bitcast(words.type)


def widened(words: IrValue, pick: int, signed: bool) -> IrValue:
    """The low (0) or high (1) byte of each half, as that half."""
    high = halves(words) << 8 * (1 - pick)
    return high.binary("ashr" if signed else "lshr", 8).bitcast(words.type)


def unkept(k: IrFunction, word: int) -> Callable[[], IrValue]:
    """A constant that each use reads from memory, for a loop that has no register to spare."""
    slot = k.stack(k.integers)
    k.do(f"store {k.lift(word, k.integers)}, {slot}")
    return lambda: k.emit(k.integers, f"load volatile {k.integers}, {slot}")
