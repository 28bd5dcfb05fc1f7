"""Vector loads and stores, of any element type."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.vector.conversions import from_memory, to_memory
from jaxgraph.kernels.cpu.vector.ir import Count, Index, IrValue, Variable, mangled

LINE = 64
_FLOAT_ELEMENTS = {DType.f32: "float", DType.f16: "half"}


@dataclass(frozen=True, eq=False)
class Pointer:
    base: IrValue
    dtype: DType
    offset: Index = 0  # in elements
    readonly: bool = False
    size: int | None = None  # of the buffer, if reads may miss it. Those then give any value

    def __add__(self, elements: Index) -> Pointer:
        return Pointer(self.base, self.dtype, self.offset + elements, self.readonly, self.size)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.address(), dtype, readonly=self.readonly)

    def address(self) -> IrValue:
        k, offset = self.base.k, self.offset // 2 if self.dtype.bits == 4 else self.offset
        return k.emit("ptr", f"getelementptr {self._element}, {self.base}, {k.lift(offset)}")

    def load(self, count: Count = None, first: Index = 0) -> IrValue:
        """Lanes outside `first` to `count` touch no memory, and hold zero.

        A 4-bit vector starts on a whole byte.
        """
        k = self.base.k
        if self.size is not None:
            return self._load_within(self.size, count, first)
        if self.dtype.bits != 4:
            return from_memory(self._read(k.lanes, count, first), self.dtype)
        pairs = self._read(k.lanes // 2, None if count is None else (count + 1) >> 1)
        doubled = k.shuffle(pairs, pairs, [lane // 2 for lane in range(k.lanes)])
        return _nibbles(doubled, k.constant([0, 1] * (k.lanes // 2)), self.dtype)

    def _load_within(self, size: int, count: Count, first: Index) -> IrValue:
        k, plain = self.base.k, replace(self, size=None)
        offset = k.lift(self.offset)
        result = Variable(
            from_memory(IrValue(k, f"<{k.lanes} x {self._element}>", "zeroinitializer"), self.dtype)
        )
        is_inside = offset.compare("ult", "", max(size - k.lanes + 1, 0))
        with k.when(is_inside):
            result.value = plain.load(count, first)
        with k.when(~is_inside):
            stop = k.min(size - offset, k.lanes if count is None else count)
            result.value = plain.load(k.max(stop, 0), k.min(k.max(-offset, first), k.lanes))
        return result.value

    def load_near(self, offsets: Sequence[int], count: Count) -> IrValue:
        """A gather of small `offsets`, by shuffling the whole vectors that hold them."""
        k, low = self.base.k, min(offsets)
        offsets = [offset - low for offset in offsets]
        first: Index = 0
        size: Index = max(offsets) + 1
        if count is not None:
            live = k.lift(k.min(k.max(count, 0), k.lanes))

            def of_live_lanes(extremes: Iterable[int]) -> IrValue:
                return k.emit("i64", f"extractelement {k.constant([0, *extremes], 'i64')}, {live}")

            size = of_live_lanes(offset + 1 for offset in itertools.accumulate(offsets, max))
            first = of_live_lanes(itertools.accumulate(offsets, min)) if low else 0
        result = None
        for at, whole in k.unrolled_vectors(max(offsets) + 1):
            part = (self + (low + at)).load(
                whole if count is None else size - at, first - at if low else 0
            )
            picks = [
                k.lanes + x - at if 0 <= x - at < k.lanes else n for n, x in enumerate(offsets)
            ]
            result = k.shuffle(part if result is None else result, part, picks)
        assert result is not None
        return result

    def splat(self) -> IrValue:
        k = self.base.k
        if self.size is not None:
            inside = k.min(k.max(self.offset, 0), self.size - 1)
            return replace(self, offset=inside, size=None).splat()
        raw = k.spread(k.emit(self._element, f"load {self._element}, {self.address()}{self._tag}"))
        if self.dtype.bits == 4:
            return _nibbles(raw, k.counting(self.offset, 0), self.dtype)
        return from_memory(raw, self.dtype)

    def gather(self, offsets: IrValue, count: Count) -> IrValue:
        k, type = self.base.k, f"<{offsets.lanes} x {self._element}>"
        offsets += k.counting(self.offset, 0)
        if self.size is not None:
            offsets = k.intrinsic("umin", offsets, self.size - 1)
        addresses = self._addresses(offsets >> 1 if self.dtype.bits == 4 else offsets)
        blank = IrValue(k, type, "zeroinitializer")
        name = f"llvm.masked.gather.{mangled(blank)}.{mangled(addresses)}"
        raw = k.call(type, name, addresses, k.lift(1, "i32"), k.mask(count), blank)
        if self.dtype.bits == 4:
            return _nibbles(raw, offsets, self.dtype)
        return from_memory(raw, self.dtype)

    def store(
        self, value: IrValue, count: Count = None, streaming: bool = False, first: Index = 0
    ) -> None:
        """`streaming` bypasses the caches, for a whole vector whose address allows it."""
        k, raw = self.base.k, to_memory(value, self.dtype)
        if isinstance(count, int) and isinstance(first, int) and not k.unit.has_fast_masks:
            self._store_pieces(raw, max(first, 0), min(count, k.lanes))
        elif count is not None:
            if self.dtype.bits < 32:  # LLVM 22 writes 4 bytes where it sees a mask of one such lane
                count = k.hidden(count)
            k.unit.store_tail(self.address(), k.mask(count) & ~k.mask(first), raw)
        elif streaming:
            size = raw.lanes * self.dtype.bits // 8
            misalignment = self.address().cast("ptrtoint", "i64") % size
            with k.when(misalignment.equals(0)):
                k.do(f"store {raw}, {self.address()}, !nontemporal !{{i32 1}}")
            with k.when(misalignment.differs(0)):
                self.store(value)
        else:
            k.do(f"store {raw}, {self.address()}, align 1")

    def _store_pieces(self, raw: IrValue, first: int, stop: int) -> None:
        k = self.base.k
        while first < stop:
            size = 1 << (stop - first).bit_length() - 1
            piece = k.shuffle(raw, raw, range(first, first + size))
            k.do(f"store {piece}, {(self + first).address()}, align 1")
            first += size

    def load_scalar(self) -> IrValue:
        """One s32, as an index."""
        return self.base.k.first(self.splat()).cast("sext", "i64")

    def store_scalar(self, value: Index) -> None:
        """An index, or a condition, as one s32."""
        k, scalar = self.base.k, self.base.k.lift(value)
        word = scalar.cast("zext" if scalar.type == "i1" else "trunc", "i32")
        k.do(f"store {word}, {self.address()}")

    def store_first(self, value: IrValue) -> None:
        k = self.base.k
        k.do(f"store {k.first(to_memory(value, self.dtype))}, {self.address()}, align 1")

    def scatter(self, offsets: IrValue, value: IrValue, count: Count) -> None:
        k, raw = self.base.k, to_memory(value, self.dtype)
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

    def _read(self, lanes: int, count: Count, first: Index = 0) -> IrValue:
        k, type = self.base.k, f"<{lanes} x {self._element}>"
        if count is None:
            return k.emit(type, f"load {type}, {self.address()}{self._tag}")
        if isinstance(count, int) and count < lanes and isinstance(first, IrValue):
            count = k.hidden(count)  # LLVM 22 may read the half that such a mask leaves out
        live = k.mask(count, lanes) & ~k.mask(first, lanes)
        return k.unit.load_tail(self.address(), live, type)

    def _addresses(self, offsets: IrValue) -> IrValue:
        instruction = f"getelementptr {self._element}, {self.base}, {offsets}"
        return self.base.k.emit(offsets.like("ptr"), instruction)


def _nibbles(bytes_: IrValue, offsets: IrValue, dtype: DType) -> IrValue:
    """From each byte, the half that the parity of its offset names: the low one first."""
    top = bytes_.cast("zext", "i32") << (28 - ((offsets & 1) << 2))
    return top.binary("ashr" if dtype == DType.s4 else "lshr", 28)


def masked_load(address: IrValue, mask: IrValue, type: str) -> IrValue:
    k, blank = address.k, IrValue(address.k, type, "zeroinitializer")
    name = f"llvm.masked.load.{mangled(blank)}.p0"
    return k.call(type, name, address, k.lift(1, "i32"), mask, blank)


def load_narrow_by_lanes(address: IrValue, mask: IrValue, type: str) -> IrValue:
    """For CPUs that can mask only words. LLVM would write a branch for each narrower lane."""
    k, blank = address.k, IrValue(address.k, type, "zeroinitializer")
    if blank.element in ("float", "i32"):
        return masked_load(address, mask, type)
    result = Variable(blank)
    with k.when(~k.any(~mask)):
        result.value = k.emit(type, f"load {type}, {address}, align 1")
    with k.when(k.any(~mask) & k.any(mask)):
        slot = k.stack(type)
        k.do(f"store {blank}, {slot}")
        _copy_lanes(address, slot, mask, blank.element)
        result.value = k.emit(type, f"load {type}, {slot}")
    return result.value


def store_narrow_by_lanes(address: IrValue, mask: IrValue, value: IrValue) -> None:
    k = address.k
    if value.element in ("float", "i32"):
        masked_store(address, mask, value)
        return
    with k.when(~k.any(~mask)):
        k.do(f"store {value}, {address}, align 1")
    with k.when(k.any(~mask) & k.any(mask)):
        slot = k.stack(value.type)
        k.do(f"store {value}, {slot}")
        _copy_lanes(slot, address, mask, value.element)


def _copy_lanes(source: IrValue, target: IrValue, mask: IrValue, element: str) -> None:
    """At least one."""
    k = mask.k
    left = Variable(mask.bitcast(f"i{mask.lanes}").cast("zext", "i64"))
    for loop in k.forever():
        lane = k.call("i64", "llvm.cttz.i64", left.value, k.lift(1, "i1"))
        here, there = (
            k.emit("ptr", f"getelementptr {element}, {x}, {lane}") for x in (source, target)
        )
        k.do(f"store {k.emit(element, f'load {element}, {here}, align 1')}, {there}, align 1")
        left.value &= left.value - 1
        loop.unless(left.value.differs(0))


def masked_store(address: IrValue, mask: IrValue, value: IrValue) -> None:
    name = f"llvm.masked.store.{mangled(value)}.p0"
    address.k.call("void", name, value, address, address.k.lift(1, "i32"), mask)
