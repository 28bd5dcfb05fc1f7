"""Vector loads and stores. In registers every float is f32 and every integer is 32 bits wide."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.ir import Count, Function, Index, Value, mangled

LINE = 64
_FLOAT_ELEMENTS = {DType.f32: "float", DType.f16: "half"}


@dataclass(frozen=True, eq=False)
class Pointer:
    base: Value
    dtype: DType
    offset: Index = 0  # in elements
    readonly: bool = False

    def __add__(self, elements: Index) -> Pointer:
        return replace(self, offset=self.offset + elements)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.address(), dtype, readonly=self.readonly)

    def address(self) -> Value:
        k, offset = self.base.k, self.offset // 2 if self.dtype.bits == 4 else self.offset
        return k.emit("ptr", f"getelementptr {self._element}, {self.base}, {k.lift(offset)}")

    def load(self, count: Count = None, first: Index = 0) -> Value:
        """Lanes outside `first` to `count` touch no memory, and hold zero.

        A 4-bit vector starts on a whole byte.
        """
        k = self.base.k
        if self.dtype.bits != 4:
            return widen(self._read(k.lanes, count, first), self.dtype)
        pairs = self._read(k.lanes // 2, None if count is None else (count + 1) >> 1)
        doubled = k.shuffle(pairs, pairs, [lane // 2 for lane in range(k.lanes)])
        return _nibbles(doubled, k.constant([0, 1] * (k.lanes // 2)), self.dtype)

    def load_near(self, offsets: Sequence[int], count: Count) -> Value:
        """A gather of rising `offsets`, by shuffling the whole vectors that hold them."""
        k, end = self.base.k, offsets[-1] + 1
        size: Index = end
        if count is not None:
            ends = k.constant([0, *(offset + 1 for offset in offsets)], "i64")
            size = k.emit(
                "i64", f"extractelement {ends}, {k.lift(k.min(k.max(count, 0), k.lanes))}"
            )
        result = None
        for at, whole in k.unrolled_vectors(end):
            part = (self + at).load(whole if count is None else size - at)
            picks = [
                k.lanes + x - at if 0 <= x - at < k.lanes else n for n, x in enumerate(offsets)
            ]
            result = k.shuffle(part if result is None else result, part, picks)
        assert result is not None
        return result

    def splat(self) -> Value:
        k = self.base.k
        raw = k.spread(k.emit(self._element, f"load {self._element}, {self.address()}{self._tag}"))
        if self.dtype.bits == 4:
            return _nibbles(raw, k.counting(self.offset, 0), self.dtype)
        return widen(raw, self.dtype)

    def gather(self, offsets: Value, count: Count) -> Value:
        k, type = self.base.k, f"<{offsets.lanes} x {self._element}>"
        offsets += k.counting(self.offset, 0)
        addresses = self._addresses(offsets >> 1 if self.dtype.bits == 4 else offsets)
        blank = Value(k, type, "zeroinitializer")
        name = f"llvm.masked.gather.{mangled(blank)}.{mangled(addresses)}"
        raw = k.call(type, name, addresses, k.lift(1, "i32"), k.mask(count), blank)
        if self.dtype.bits == 4:
            return _nibbles(raw, offsets, self.dtype)
        return widen(raw, self.dtype)

    def store(
        self, value: Value, count: Count = None, streaming: bool = False, first: Index = 0
    ) -> None:
        """`streaming` bypasses the caches, for a whole vector whose address allows it."""
        k, raw = self.base.k, narrow(value, self.dtype)
        if count is not None:
            if self.dtype.bits < 32:  # LLVM 22 writes 4 bytes where it sees a mask of one such lane
                hidden = f'call i64 asm "", "=r,0"({k.lift(count)}) nounwind memory(none)'
                count = k.emit("i64", hidden)
            name = f"llvm.masked.store.{mangled(raw)}.p0"
            k.call(
                "void", name, raw, self.address(), k.lift(1, "i32"), k.mask(count) & ~k.mask(first)
            )
        elif streaming:
            size = raw.lanes * self.dtype.bits // 8
            misalignment = self.address().cast("ptrtoint", "i64") % size
            with k.when(misalignment.equals(0)):
                k.do(f"store {raw}, {self.address()}, !nontemporal !{{i32 1}}")
            with k.when(misalignment.differs(0)):
                self.store(value)
        else:
            k.do(f"store {raw}, {self.address()}, align 1")

    def load_scalar(self) -> Value:
        """One s32, as an index."""
        return self.base.k.first(self.splat()).cast("sext", "i64")

    def store_scalar(self, value: Index) -> None:
        """An index, or a condition, as one s32."""
        k, scalar = self.base.k, self.base.k.lift(value)
        word = scalar.cast("zext" if scalar.type == "i1" else "trunc", "i32")
        k.do(f"store {word}, {self.address()}")

    def store_first(self, value: Value) -> None:
        k = self.base.k
        k.do(f"store {k.first(narrow(value, self.dtype))}, {self.address()}, align 1")

    def scatter(self, offsets: Value, value: Value, count: Count) -> None:
        k, raw = self.base.k, narrow(value, self.dtype)
        addresses = self._addresses(offsets + k.counting(self.offset, 0))
        name = f"llvm.masked.scatter.{mangled(raw)}.{mangled(addresses)}"
        k.call("void", name, raw, addresses, k.lift(1, "i32"), k.mask(count))

    def prefetch(self) -> None:
        k = self.base.k
        for_reading, into_l2, as_data = (k.lift(hint, "i32") for hint in (0, 2, 1))
        k.call("void", "llvm.prefetch.p0", self.address(), for_reading, into_l2, as_data)

    @property
    def _element(self) -> str:
        return _FLOAT_ELEMENTS.get(self.dtype, f"i{max(self.dtype.bits, 8)}")

    @property
    def _tag(self) -> str:
        return ", align 1, !invariant.load !{}" if self.readonly else ", align 1"

    def _read(self, lanes: int, count: Count, first: Index = 0) -> Value:
        k, type = self.base.k, f"<{lanes} x {self._element}>"
        if count is None:
            return k.emit(type, f"load {type}, {self.address()}{self._tag}")
        blank = Value(k, type, "zeroinitializer")
        name = f"llvm.masked.load.{mangled(blank)}.p0"
        live = k.mask(count, lanes) & ~k.mask(first, lanes)
        return k.call(type, name, self.address(), k.lift(1, "i32"), live, blank)

    def _addresses(self, offsets: Value) -> Value:
        instruction = f"getelementptr {self._element}, {self.base}, {offsets}"
        return self.base.k.emit(offsets.like("ptr"), instruction)


def widen(raw: Value, dtype: DType) -> Value:
    k = raw.k
    match dtype:
        case DType.f32:
            return raw
        case DType.f16:
            return raw.cast("fpext", "float")
        case DType.bf16:
            return (raw.cast("zext", "i32") << 16).bitcast(k.floats)
        case DType.f8_e5m2:
            return widen((raw.cast("zext", "i16") << 8).bitcast(raw.like("half")), DType.f16)
        case DType.f8_e4m3:
            bits = raw.cast("zext", "i16")
            scaled = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).bitcast(raw.like("half"))
            is_nan = (bits & 0x7F).equals(0x7F)
            return k.select(is_nan, float("nan"), widen(scaled, DType.f16) * 256.0)
        case DType.boolean:
            return raw.differs(0)
    return raw.cast("sext" if dtype.startswith("s") else "zext", "i32")


def narrow(value: Value, dtype: DType, exact: bool = False) -> Value:
    """The bits that stand for `value` in memory. `exact` says that no rounding is needed.

    Integers are in range already, and so are 8-bit floats: their ops round them.
    """
    k = value.k
    match dtype:
        case DType.f32:
            return value
        case DType.f16:
            return value.cast("fptrunc", "half")
        case DType.bf16 if k.isa.has_bf16_dot and not exact:
            rounded = k.call(value.like("bfloat"), "llvm.x86.avx512bf16.cvtneps2bf16.512", value)
            return rounded.bitcast(value.like("i16"))
        case DType.bf16:
            bits = value.bitcast(k.integers)
            if not exact:
                nearest = bits + 0x7FFF + (bits >> 16 & 1)
                bits = k.select(value.differs(value), bits | 1 << 22, nearest)
            return (bits >> 16).cast("trunc", "i16")
        case DType.f8_e5m2:
            return (narrow(value, DType.f16).bitcast(value.like("i16")) >> 8).cast("trunc", "i8")
        case DType.f8_e4m3:
            bits = narrow(value * (1 / 256), DType.f16).bitcast(value.like("i16"))
            byte = bits >> 7 & 0x7F | bits >> 8 & 0x80
            return k.select(value.differs(value), 0x7F, byte).cast("trunc", "i8")
        case DType.boolean:
            return value.cast("zext", "i8")
    return value.cast("trunc", f"i{dtype.bits}")


def transposed(k: Function, vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, by swapping ever larger blocks across the diagonal."""
    rows, size = list(vectors), 1
    while size < k.lanes:
        for n in (n for n in range(k.lanes) if not n & size):
            rows[n], rows[n + size] = _swap_blocks(k, rows[n], rows[n + size], size)
        size *= 2
    return rows


def picked(vectors: Sequence[Value], picks: Value) -> Value:
    """Each lane takes the float that its pick names, counting through all of `vectors`."""
    k, result = picks.k, vectors[0]
    step = 2 if k.lanes == 16 else 1  # vectors that one instruction picks from
    for n in range(0, len(vectors), step):
        first, *second = vectors[n : n + step]
        if second:
            part = k.call(k.floats, "llvm.x86.avx512.vpermi2var.ps.512", first, picks, *second)
        else:
            name = "avx512.permvar.sf.512" if k.lanes == 16 else "avx2.permps"
            part = k.call(k.floats, f"llvm.x86.{name}", first, picks)
        result = k.select(picks >= n * k.lanes, part, result) if n else part
    return result


def lane_totals(
    k: Function, vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = Value.__add__
) -> Value:
    """From a square of vectors, one whose lanes hold their totals."""
    size = 1
    while size < k.lanes:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, size = [combine(*_swap_blocks(k, *pair, size)) for pair in pairs], size * 2
    return vectors[0]


def _swap_blocks(k: Function, upper: Value, lower: Value, size: int) -> tuple[Value, Value]:
    picks = [lane + (k.lanes - size) * bool(lane & size) for lane in range(k.lanes)]
    return k.shuffle(upper, lower, picks), k.shuffle(upper, lower, [pick + size for pick in picks])


def _nibbles(bytes_: Value, offsets: Value, dtype: DType) -> Value:
    """From each byte, the half that the parity of its offset names: the low one first."""
    top = bytes_.cast("zext", "i32") << (28 - ((offsets & 1) << 2))
    return top.binary("ashr" if dtype == DType.s4 else "lshr", 28)
