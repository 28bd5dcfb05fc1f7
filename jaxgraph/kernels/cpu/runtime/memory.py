"""Where kernels work: each thread's scratch, and the arenas that calls take turns at."""

from jaxgraph.kernels.cpu.runtime.words import LINE_WORDS, at, get, put
from jaxgraph.kernels.cpu.vector.ir import Index, IrFunction, IrValue, Variable, VectorUnit

KEPT_SCRATCH = 64 << 20  # a thread frees more than this after each launch
HUGE_PAGE, _MADV_HUGEPAGE, _MADV_FREE = 2 << 20, 14, 8
_IDLE_ARENAS = 64  # at most: one for each call that has run beside others

GLOBALS = (
    "@scratch_key = internal global i64 0\n"
    f"@arenas = internal global [{_IDLE_ARENAS} x ptr] zeroinitializer\n"
)


def functions(unit: VectorUnit) -> list[IrFunction]:
    return [_scratch(unit), _take_arena(unit), _return_arena(unit)]


def advise_huge_pages(memory: IrValue, size: IrValue) -> None:
    """Fresh memory then faults in ten times faster, and streams with fewer misses of the TLB."""
    k, address = memory.k, memory.cast("ptrtoint", "i64")
    start, end = (address + (HUGE_PAGE - 1)) & -HUGE_PAGE, (address + size) & -HUGE_PAGE
    with k.when(start < end):
        k.call("i32", "madvise", start, end - start, k.lift(_MADV_HUGEPAGE, "i32"))


def _scratch(unit: VectorUnit) -> IrFunction:
    """This thread's scratch, which grows at need and ends with the thread. Null without memory."""
    k = IrFunction(unit, "scratch", ["i64"], "ptr")
    size, key = k.parameters[0] + 8 * LINE_WORDS, get(IrValue(k, "ptr", "@scratch_key"), 0)
    block = k.call("ptr", "pthread_getspecific", key)
    with k.when(block.differs(0)), k.when(get(block, 0) >= size):
        k.leave(at(block, LINE_WORDS))
    k.call("i32", "pthread_setspecific", key, k.lift(0, "ptr"))
    block = _larger_block(block, size)
    k.call("i32", "pthread_setspecific", key, block)
    k.leave(at(block, LINE_WORDS))
    return k


def shed_scratch(scratch: IrValue, size: IrValue) -> None:
    k = scratch.k
    with k.when(size > KEPT_SCRATCH):
        k.call("void", "free", at(scratch, -LINE_WORDS))
        key = get(IrValue(k, "ptr", "@scratch_key"), 0)
        k.call("i32", "pthread_setspecific", key, k.lift(0, "ptr"))


def _larger_block(old: IrValue, size: IrValue) -> IrValue:
    """Huge pages, whose first word is their size. Without memory, the caller returns null."""
    k = old.k
    k.call("void", "free", old)
    size = (size + (HUGE_PAGE - 1)) & -HUGE_PAGE
    block = k.call("ptr", "aligned_alloc", k.lift(HUGE_PAGE), size)
    with k.when(block.equals(0)):
        k.leave(block)
    advise_huge_pages(block, size)
    put(block, 0, size)
    return block


def _exchange_arena(slot: Index, block: IrValue) -> IrValue:
    place = at(IrValue(block.k, "ptr", "@arenas"), slot)
    return block.k.emit("ptr", f"atomicrmw xchg {place}, {block} acq_rel")


def _take_arena(unit: VectorUnit) -> IrFunction:
    """All programs share the idle arenas, which grow to the largest need. Null without memory."""
    k = IrFunction(unit, "take_arena", ["i64"], "ptr")
    size, null = k.parameters[0] + 8 * LINE_WORDS, k.lift(0, "ptr")
    block, slot = Variable(null), Variable(k.lift(0))
    for loop in k.forever():
        loop.unless(block.value.equals(0) & (slot.value < _IDLE_ARENAS))
        block.value = _exchange_arena(slot.value, null)
        slot.value += 1
    with k.when(block.value.differs(0)), k.when(get(block.value, 0) >= size):
        k.leave(at(block.value, LINE_WORDS))
    k.leave(at(_larger_block(block.value, size), LINE_WORDS))
    return k


def _return_arena(unit: VectorUnit) -> IrFunction:
    """The system may take an idle arena's pages if it runs short, but for the one with its size."""
    k = IrFunction(unit, "return_arena", ["ptr", "i64"])
    block = Variable(at(k.parameters[0], -LINE_WORDS))
    start, size = block.value.cast("ptrtoint", "i64") + HUGE_PAGE, get(block.value, 0)
    with k.when(k.parameters[1] + 8 * LINE_WORDS > HUGE_PAGE):  # else the call used no others
        k.call("i32", "madvise", start, size - HUGE_PAGE, k.lift(_MADV_FREE, "i32"))
    for slot in k.range(_IDLE_ARENAS):
        block.value = _exchange_arena(slot, block.value)
        with k.when(block.value.equals(0)):
            k.leave()
    k.call("void", "free", block.value)
    return k
