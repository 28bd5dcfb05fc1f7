"""The one XLA FFI handler: find a kernel by its key, and spread its tasks over XLA's threads.

Each worker starts on its own share of the tasks, so that neighbours meet in one cache, and then
takes from the others' shares. It then waits a little in a seat, where the next launch finds it
without waking a thread. Positions count 8-byte words, as in XLA's `ffi/api/c_api.h`.
"""

import sys
from collections.abc import Iterator

from jaxgraph.kernels.cpu.vector.ir import Index, IrFunction, IrValue, Variable, VectorUnit, module

FFI_VERSION = (0, 3)
TABLE_SLOTS = 1 << 16
KEPT_SCRATCH = 64 << 20  # a thread frees more than this after each launch
# A kernel's entry in the table.
# Of its THREADS, all that are beyond WOKEN_THREADS are taken only if they are waiting already.
KEY, TASK_FUNCTION, TASKS, SCRATCH_BYTES, THREADS, WOKEN_THREADS, ENTRY_WORDS = range(7)

_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 1, 2, 3, 7, 12, 20  # a call frame
_CREATE_ERROR, _SCHEDULE, _POOL_SIZE, _DESTROY_ERROR = 6, 17, 18, 8  # the API's functions
# A job opens with a copy of the entry. Words that workers contend for have a cache line each.
_BUFFERS, _CALLERS_CORE, _REFERENCES, _JOINED, _DONE, _LINE = 6, 7, 8, 9, 16, 8
_OPEN, _SHARES = 24, 32  # how many shares have tasks left, and then the next task of each
_U16 = 7  # no tensor has this type, so such an argument holds the address of one
# By XLA's number for a type: its bits, and a byte that makes NaN, True or a conspicuous integer.
_POISONS = {
    1: (8, 0x01),  # pred
    **dict.fromkeys((21, 22), (4, 0x55)),  # s4, u4
    **dict.fromkeys((2, 6), (8, 0x5A)),  # s8, u8
    3: (16, 0x5A),  # s16
    **dict.fromkeys((4, 8), (32, 0x5A)),  # s32, u32
    **dict.fromkeys((19, 20), (8, 0xFF)),  # f8_e5m2, f8_e4m3
    **dict.fromkeys((10, 16), (16, 0xFF)),  # f16, bf16
    11: (32, 0xFF),  # f32
}
_HUGE_PAGE, _MADV_HUGEPAGE, _MADV_FREE = 2 << 20, 14, 8
# The attribute of a launch that uses an arena. An entry for each buffer follows these words.
_ATTRIBUTE_COUNT, _ARENA_BYTES, _IS_FIRST, _IS_LAST, _PLACES = 17, 0, 1, 2, 3
_IDLE_ARENAS = 64  # at most: one for each call that has run beside others
# A seat has a cache line, and holds one of these or else the job that its worker is to join.
_SEATS, _EMPTY, _WAITING = 256, 0, 1
_IS_LINUX, _MASK_WORDS = sys.platform == "linux", 16
_PATIENCE = 50  # microseconds for which a worker waits for the next launch
_MESSAGE = "jaxgraph: a generated kernel is not loaded, or has no memory to work in"


def scheduler_module(unit: VectorUnit) -> str:
    """XLA calls `handler`. Call `setup` once before, with two addresses.

    One is the kernel table's, and one that of a word that turns poisoning on while it is not 0.
    """
    parts = (
        _setup,
        _scratch,
        _drain,
        _release,
        _worker,
        _poison,
        _take_arena,
        _return_arena,
        _handler,
    )
    preamble = (
        "@scratch_key = internal global i64 0\n"
        "@kernels = internal global ptr null\n"
        "@poisoning = internal global ptr null\n"
        f"@arenas = internal global [{_IDLE_ARENAS} x ptr] zeroinitializer\n"
        f"@seats = internal global [{_SEATS * _LINE} x i64] zeroinitializer, align {8 * _LINE}\n"
        f'@message = private constant [{len(_MESSAGE) + 1} x i8] c"{_MESSAGE}\\00"'
    )
    return module([part(unit) for part in parts], preamble)


def _at(base: IrValue, word: Index) -> IrValue:
    return base.k.emit("ptr", f"getelementptr i64, {base}, {base.k.lift(word)}")


def _get(base: IrValue, *path: Index, type: str = "i64") -> IrValue:
    """Follow pointers along `path`, and load the last word as `type`."""
    for word in path[:-1]:
        base = _get(base, word, type="ptr")
    return base.k.emit(type, f"load {type}, {_at(base, path[-1])}")


def _set(base: IrValue, word: Index, value: Index) -> None:
    base.k.do(f"store {base.k.lift(value)}, {_at(base, word)}")


def _add(base: IrValue, word: Index, amount: Index) -> IrValue:
    return base.k.emit("i64", f"atomicrmw add {_at(base, word)}, {base.k.lift(amount)} acq_rel")


def _watch(base: IrValue, word: Index) -> IrValue:
    return base.k.emit("i64", f"load atomic i64, {_at(base, word)} acquire, align 8")


def _replace(word: IrValue, old: Index, new: Index) -> IrValue:
    """Whether the word held `old`, and so has changed."""
    k = word.k
    pair = k.emit("{i64, i1}", f"cmpxchg {word}, {k.lift(old)}, {k.lift(new)} acq_rel acquire")
    return k.emit("i1", f"extractvalue {pair}, 1")


def _call_api(frame: IrValue, function: int, *fields: Index) -> IrValue:
    k = frame.k
    arguments = k.stack(f"[{2 + len(fields)} x i64]")
    for word, field in enumerate([8 * (2 + len(fields)), 0, *fields]):
        _set(arguments, word, field)
    return k.call("ptr", _get(frame, _API, function, type="ptr"), arguments)


def _advise_huge_pages(memory: IrValue, size: IrValue) -> None:
    """Fresh memory then faults in ten times faster, and streams with fewer misses of the TLB."""
    k, address = memory.k, memory.cast("ptrtoint", "i64")
    start, end = (address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE, (address + size) & -_HUGE_PAGE
    with k.when(start < end):
        k.call("i32", "madvise", start, end - start, k.lift(_MADV_HUGEPAGE, "i32"))


def _setup(unit: VectorUnit) -> IrFunction:
    k = IrFunction(unit, "setup", ["ptr", "ptr"], "i32")
    _set(IrValue(k, "ptr", "@kernels"), 0, k.parameters[0])
    _set(IrValue(k, "ptr", "@poisoning"), 0, k.parameters[1])
    k.declarations["free"] = "declare void @free(ptr)"
    key, destructor = IrValue(k, "ptr", "@scratch_key"), IrValue(k, "ptr", "@free")
    k.leave(k.call("i32", "pthread_key_create", key, destructor))
    return k


def _scratch(unit: VectorUnit) -> IrFunction:
    """This thread's scratch, which grows at need and ends with the thread. Null without memory."""
    k = IrFunction(unit, "scratch", ["i64"], "ptr")
    size, key = k.parameters[0] + 8 * _LINE, _get(IrValue(k, "ptr", "@scratch_key"), 0)
    block = k.call("ptr", "pthread_getspecific", key)
    with k.when(block.differs(0)), k.when(_get(block, 0) >= size):
        k.leave(_at(block, _LINE))
    k.call("i32", "pthread_setspecific", key, k.lift(0, "ptr"))
    block = _larger_block(block, size)
    k.call("i32", "pthread_setspecific", key, block)
    k.leave(_at(block, _LINE))
    return k


def _larger_block(old: IrValue, size: IrValue) -> IrValue:
    """Huge pages, whose first word is their size. Without memory, the caller returns null."""
    k = old.k
    k.call("void", "free", old)
    size = (size + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
    block = k.call("ptr", "aligned_alloc", k.lift(_HUGE_PAGE), size)
    with k.when(block.equals(0)):
        k.leave(block)
    _advise_huge_pages(block, size)
    _set(block, 0, size)
    return block


def _exchange_arena(slot: Index, block: IrValue) -> IrValue:
    place = _at(IrValue(block.k, "ptr", "@arenas"), slot)
    return block.k.emit("ptr", f"atomicrmw xchg {place}, {block} acq_rel")


def _take_arena(unit: VectorUnit) -> IrFunction:
    """All programs share the idle arenas, which grow to the largest need. Null without memory."""
    k = IrFunction(unit, "take_arena", ["i64"], "ptr")
    size, null = k.parameters[0] + 8 * _LINE, k.lift(0, "ptr")
    block, slot = Variable(null), Variable(k.lift(0))
    for loop in k.forever():
        loop.unless(block.value.equals(0) & (slot.value < _IDLE_ARENAS))
        block.value = _exchange_arena(slot.value, null)
        slot.value += 1
    with k.when(block.value.differs(0)), k.when(_get(block.value, 0) >= size):
        k.leave(_at(block.value, _LINE))
    k.leave(_at(_larger_block(block.value, size), _LINE))
    return k


def _return_arena(unit: VectorUnit) -> IrFunction:
    """The system may take an idle arena's pages if it runs short, but for the one with its size."""
    k = IrFunction(unit, "return_arena", ["ptr"])
    block = Variable(_at(k.parameters[0], -_LINE))
    start, size = block.value.cast("ptrtoint", "i64") + _HUGE_PAGE, _get(block.value, 0)
    k.call("i32", "madvise", start, size - _HUGE_PAGE, k.lift(_MADV_FREE, "i32"))
    for slot in k.range(_IDLE_ARENAS):
        block.value = _exchange_arena(slot, block.value)
        with k.when(block.value.equals(0)):
            k.leave()
    k.call("void", "free", block.value)
    return k


def _shed_scratch(job: IrValue, scratch: IrValue) -> None:
    k = job.k
    with k.when(_get(job, SCRATCH_BYTES) > KEPT_SCRATCH):
        k.call("void", "free", _at(scratch, -_LINE))
        key = _get(IrValue(k, "ptr", "@scratch_key"), 0)
        k.call("i32", "pthread_setspecific", key, k.lift(0, "ptr"))


def _drain(unit: VectorUnit) -> IrFunction:
    """Run tasks until none is left, and give their number."""
    k = IrFunction(unit, "drain", ["ptr", "ptr"], "i64")
    job, scratch = k.parameters
    threads, tasks, me = _get(job, THREADS), _get(job, TASKS), _add(job, _JOINED, 1)
    done = Variable(k.lift(0))
    _set(scratch, 0, -1)  # a kernel notes here what its scratch still holds from the last task
    turn = Variable(me)
    # Were each worker to go through all shares, the cost would be the square of their number.
    for search in k.forever():
        search.unless((turn.value < me + threads) & (_watch(job, _OPEN) > 0))
        share = turn.value % threads
        turn.value += 1
        counter, end = share * _LINE + _SHARES, (share + 1) * tasks // threads
        for loop in k.forever():
            loop.unless(_watch(job, counter) < end)
            task = _add(job, counter, 1)
            loop.unless(task < end)
            with k.when(task.equals(end - 1)):
                _add(job, _OPEN, -1)
            function, buffers = (_get(job, word, type="ptr") for word in (TASK_FUNCTION, _BUFFERS))
            k.call("void", function, buffers, scratch, task)
            done.value += 1
    unit.store_fence(k)
    _shed_scratch(job, scratch)
    k.leave(done.value)
    return k


def _release(unit: VectorUnit) -> IrFunction:
    k = IrFunction(unit, "release", ["ptr"])
    with k.when(_add(k.parameters[0], _REFERENCES, -1).equals(1)):
        k.call("void", "free", k.parameters[0])
    return k


def _worker(unit: VectorUnit) -> IrFunction:
    """It may start after the call has returned: it then finds no task, and drops the job."""
    k = IrFunction(unit, "worker", ["ptr"])
    current = Variable(k.parameters[0])
    for loop in k.forever():
        job, done = current.value, Variable(k.lift(0))
        _leave_core(_get(job, _CALLERS_CORE))
        scratch = k.call("ptr", "scratch", _get(job, SCRATCH_BYTES))
        with k.when(scratch.differs(0)):
            done.value = k.call("i64", "drain", job, scratch)
        seat = _take_seat(_get(job, THREADS) - 1)  # before the next launch can come to look
        _add(job, _DONE, done.value)
        k.call("void", "release", job)
        loop.unless(seat.differs(0))
        start = k.call("i64", "llvm.readcyclecounter")
        for spin in k.forever():
            spin.unless(_watch(seat, 0).equals(_WAITING))
            waited = k.call("i64", "llvm.readcyclecounter") - start
            spin.unless(waited.compare("ult", "", unit.tick_rate(k) * _PATIENCE))
            unit.spin_pause(k)
        loop.unless(~_replace(seat, _WAITING, _EMPTY))
        current.value = k.emit("ptr", f"inttoptr {_watch(seat, 0)} to ptr")
        k.do(f"store atomic i64 {_EMPTY}, {seat} release, align 8")
    return k


def _core(k: IrFunction) -> IrValue:
    """On which this thread runs, or -1 if that is not known."""
    return k.call("i32", "sched_getcpu").cast("sext", "i64") if _IS_LINUX else k.lift(-1)


def _leave_core(core: IrValue) -> None:
    """Linux may wake a worker on its caller's core, and leave it there while others are idle."""
    k = core.k
    if not _IS_LINUX:
        return
    with k.when(_core(k).equals(core) & core.compare("ult", "", 64 * _MASK_WORDS)):
        mask = k.stack(f"[{_MASK_WORDS} x i64]")
        arguments = k.lift(0, "i32"), k.lift(8 * _MASK_WORDS), mask
        with k.when(k.call("i32", "sched_getaffinity", *arguments).equals(0)):
            allowed = _get(mask, core // 64)
            for word in (allowed & ~(k.lift(1) << core % 64), allowed):
                _set(mask, core // 64, word)
                k.call("i32", "sched_setaffinity", *arguments)


def _seats(count: IrValue) -> Iterator[IrValue]:
    k = count.k
    for number in k.range(k.min(count, _SEATS)):
        yield _at(IrValue(k, "ptr", "@seats"), number * _LINE)


def _take_seat(helpers: IrValue) -> IrValue:
    """Null if as many wait already as such a job has `helpers`."""
    k = helpers.k
    own = Variable(k.lift(0, "ptr"))
    for seat in _seats(helpers):
        with k.when(own.value.equals(0)), k.when(_watch(seat, 0).equals(_EMPTY)):
            own.value = k.select(_replace(seat, _EMPTY, _WAITING), seat, own.value)
    return own.value


def _call_helpers(frame: IrValue, job: IrValue, helpers: IrValue) -> None:
    """Those that wait, and XLA's pool for the rest."""
    k, missing = frame.k, Variable(helpers)
    _set(job, _CALLERS_CORE, _core(k))
    for seat in _seats(helpers):
        with k.when(_replace(seat, _WAITING, job.cast("ptrtoint", "i64"))):
            missing.value -= 1
    for _ in k.range(missing.value):
        _call_api(frame, _SCHEDULE, _get(frame, _CONTEXT), IrValue(k, "ptr", "@worker"), job)


def _poison(unit: VectorUnit) -> IrFunction:
    """Spoil the memory of one of XLA's buffers."""
    k = IrFunction(unit, "poison", ["ptr"])
    (buffer,) = k.parameters
    data, size = _get(buffer, 3, type="ptr"), _bytes_of(buffer)
    for dtype, (_, byte) in _POISONS.items():
        with k.when(_get(buffer, 2, type="i32").equals(dtype)):
            k.call("ptr", "memset", data, k.lift(byte, "i32"), size)
    return k


def _bytes_of(buffer: IrValue) -> IrValue:
    """Of one of XLA's buffers. 0 for a type that kernels do not write."""
    k, dtype = buffer.k, _get(buffer, 2, type="i32")
    bits = Variable(k.lift(0))
    for number, (width, _) in _POISONS.items():
        bits.value = k.select(dtype.equals(number), width, bits.value)
    for axis in k.range(_get(buffer, 4)):
        bits.value *= _get(buffer, 5, axis)
    return bits.value // 8


def _arena_of(frame: IrValue, buffers: IrValue, count: IrValue) -> IrValue:
    """Its address comes in the last of XLA's `count` buffers, and goes on in the first."""
    k, places = frame.k, _get(frame, _ATTRIBUTES, 1, 2, type="ptr")
    arena, is_first = Variable(k.lift(0, "ptr")), _get(places, _IS_FIRST).differs(0)
    with k.when(is_first):
        arena.value = k.call("ptr", "take_arena", _get(places, _ARENA_BYTES))
    with k.when(~is_first):
        arena.value = _get(buffers, count - 1, 0, type="ptr")
    _set(_get(buffers, 0, type="ptr"), 0, arena.value)
    return arena.value


def _place_buffers(frame: IrValue, buffers: IrValue, count: IrValue, arena: IrValue) -> IrValue:
    """The kernel's own list, after XLA's. A place is an offset, or from -1 down one of XLA's."""
    k, own = frame.k, _at(buffers, count)
    for n in k.range(_get(frame, _ATTRIBUTES, 1, 1) - _PLACES):
        place = _get(frame, _ATTRIBUTES, 1, 2, n + _PLACES)
        _set(own, n, arena.cast("ptrtoint", "i64") + place)
        with k.when(place < 0):
            _set(own, n, _get(buffers, -place - 1))
    return own


def _handler(unit: VectorUnit) -> IrFunction:
    k = IrFunction(unit, "handler", ["ptr"], "ptr")
    (frame,), success = k.parameters, k.lift(0, "ptr")

    def fail_if(condition: IrValue) -> None:
        with k.when(condition):
            k.leave(_call_api(frame, _CREATE_ERROR, IrValue(k, "ptr", "@message"), 13))

    with k.when(_get(frame, _EXTENSION).differs(0)):  # XLA asks for our version
        _set(_get(frame, _EXTENSION, 3, type="ptr"), 3, FFI_VERSION[0] | FFI_VERSION[1] << 32)
        k.leave(success)

    key, probes = _get(frame, _ATTRIBUTES, 0, 1, 0), Variable(k.lift(0))
    for loop in k.forever():
        fail_if(probes.value.equals(TABLE_SLOTS))
        slot = (key + probes.value) % TABLE_SLOTS
        entry = _at(_get(IrValue(k, "ptr", "@kernels"), 0, type="ptr"), slot * ENTRY_WORDS)
        loop.unless(_get(entry, KEY).differs(key))
        probes.value += 1

    pool = k.stack("i64")
    _set(pool, 0, 0)
    with k.when(_get(entry, THREADS) > 1):
        error = _call_api(frame, _POOL_SIZE, _get(frame, _CONTEXT), pool)
        with k.when(error.differs(0)):  # no pool: the caller works alone
            _call_api(frame, _DESTROY_ERROR, error)
    most, at_hand = k.lift(k.min(_get(entry, THREADS), _get(pool, 0) + 1)), Variable(k.lift(1))
    for seat in _seats(most - 1):
        at_hand.value += _watch(seat, 0).equals(_WAITING).cast("zext", "i64")
    threads = k.lift(k.min(most, k.max(_get(entry, WOKEN_THREADS), at_hand.value)))
    results, arguments = _get(frame, _RESULTS), _get(frame, _ARGUMENTS)
    words = threads * _LINE + _SHARES
    scratch = k.call("ptr", "scratch", _get(entry, SCRATCH_BYTES))
    fail_if(scratch.equals(0))
    has_arena, place_count = _get(frame, _ATTRIBUTE_COUNT) > 1, Variable(k.lift(0))
    with k.when(has_arena):
        place_count.value = _get(frame, _ATTRIBUTES, 1, 1) - _PLACES
    job = k.call("ptr", "malloc", (words + results + arguments + place_count.value) * 8)
    fail_if(job.equals(0))

    tasks, buffers = _get(entry, TASKS), _at(job, words)
    header: dict[int, Index] = {word: _get(entry, word) for word in range(ENTRY_WORDS)}
    header |= {THREADS: threads, _REFERENCES: threads, _JOINED: 0, _BUFFERS: buffers, _DONE: 0}
    header[_OPEN] = threads
    for word, value in header.items():
        _set(job, word, value)
    for share in k.range(threads):
        _set(job, share * _LINE + _SHARES, tasks * share // threads)
    for n in k.range(results):
        _set(buffers, n, _get(frame, _RESULTS + 2, n, 3))
        result = _get(frame, _RESULTS + 2, n, type="ptr")
        _advise_huge_pages(_get(result, 3, type="ptr"), _bytes_of(result))
        with k.when(_get(IrValue(k, "ptr", "@poisoning"), 0, 0).differs(0)):
            is_fresh = Variable(k.lift(1, "i1"))  # and not an operand that is updated in place
            for m in k.range(arguments):
                is_fresh.value &= _get(frame, _ARGUMENTS + 2, m, 3).differs(_get(buffers, n))
            with k.when(is_fresh.value):
                k.call("void", "poison", result)
    for n in k.range(arguments):
        argument = _get(frame, _ARGUMENTS + 2, n, type="ptr")
        _set(buffers, results + n, _get(argument, 3))
        with k.when(_get(argument, 2, type="i32").equals(_U16)):
            _set(buffers, results + n, _get(argument, 3, 0))

    with k.when(has_arena):
        arena = _arena_of(frame, buffers, results + arguments)
        with k.when(arena.equals(0)):
            k.call("void", "free", job)
        fail_if(arena.equals(0))
        _set(job, _BUFFERS, _place_buffers(frame, buffers, results + arguments, arena))
    _call_helpers(frame, job, threads - 1)
    _add(job, _DONE, k.call("i64", "drain", job, scratch))
    # What is left are tasks under way, so this wait lasts one task at most.
    spins = Variable(k.lift(0))
    for loop in k.forever():
        loop.unless(_watch(job, _DONE) < tasks)
        unit.spin_pause(k)
        spins.value += 1
        with k.when(spins.value > 4096):
            k.call("i32", "sched_yield")
    with k.when(has_arena), k.when(_get(frame, _ATTRIBUTES, 1, 2, _IS_LAST).differs(0)):
        k.call("void", "return_arena", _get(buffers, 0, 0, type="ptr"))
    k.call("void", "release", job)
    k.leave(success)
    return k
