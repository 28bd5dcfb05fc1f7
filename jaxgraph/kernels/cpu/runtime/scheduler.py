"""Find a kernel by its key, and spread its tasks over XLA's threads.

Each worker starts on its own share of the tasks, so that neighbours meet in one cache, and then
takes from the others' shares. It then waits a little in a seat, where the next launch finds it
without waking a thread. Positions count 8-byte words, as in XLA's `ffi/api/c_api.h`.
"""

import sys
from collections.abc import Iterator

from jaxgraph.kernels.cpu.runtime.memory import shed_scratch
from jaxgraph.kernels.cpu.runtime.words import LINE_WORDS, add, at, exchange_if, get, put, watch
from jaxgraph.kernels.cpu.vector.ir import Index, IrFunction, IrValue, Variable, VectorUnit

TABLE_SLOTS = 1 << 16
# A kernel's entry in the table.
# Of its THREADS, all that are beyond WOKEN_THREADS are taken only if they are waiting already.
KEY, TASK_FUNCTION, TASKS, SCRATCH_BYTES, THREADS, WOKEN_THREADS, ENTRY_WORDS = range(7)
# The process's settings. Poisoning is on while its word is not 0.
POISONING, MOST_THREADS, SETTING_WORDS = range(3)

_API, _CONTEXT = 2, 3  # in a call frame
_SCHEDULE, _POOL_SIZE, _DESTROY_ERROR = 17, 18, 8  # the API's functions
# A job opens with a copy of the entry. Words that workers contend for have a cache line each.
_BUFFERS, _CALLERS_CORE, _REFERENCES, _JOINED, _DONE = 6, 7, 8, 9, 16
_OPEN, _SHARES = 24, 32  # how many shares have tasks left, and then the next task of each
# A seat has a cache line, and holds one of these or else the job that its worker is to join.
_SEATS, _EMPTY, _WAITING = 256, 0, 1
_IS_LINUX, _MASK_WORDS = sys.platform == "linux", 16
_PATIENCE = 50  # microseconds for which a worker waits for the next launch

GLOBALS = (
    "@kernels = internal global ptr null\n"
    f"@seats = internal global [{_SEATS * LINE_WORDS} x i64] zeroinitializer, align 64\n"
)


def functions(unit: VectorUnit) -> list[IrFunction]:
    return [_launch(unit), _drain(unit), _release(unit), _worker(unit)]


def call_api(frame: IrValue, function: int, *fields: Index) -> IrValue:
    k = frame.k
    arguments = k.stack(f"[{2 + len(fields)} x i64]")
    for word, field in enumerate([8 * (2 + len(fields)), 0, *fields]):
        put(arguments, word, field)
    return k.call("ptr", get(frame, _API, function, type="ptr"), arguments)


def _launch(unit: VectorUnit) -> IrFunction:
    """Run the kernel with a key on a list of buffers. False if it is missing, or memory is."""
    k = IrFunction(unit, "launch", ["ptr", "i64", "ptr"], "i1")
    (frame, key, buffers), probes = k.parameters, Variable(k.lift(0))

    def fail_if(condition: IrValue) -> None:
        with k.when(condition):
            k.leave(k.lift(False, "i1"))

    for loop in k.forever():
        fail_if(probes.value.equals(TABLE_SLOTS))
        slot = (key + probes.value) % TABLE_SLOTS
        entry = at(get(IrValue(k, "ptr", "@kernels"), 0, type="ptr"), slot * ENTRY_WORDS)
        loop.unless(get(entry, KEY).differs(key))
        probes.value += 1
    threads, tasks = _thread_count(frame, entry), get(entry, TASKS)
    scratch = k.call("ptr", "scratch", get(entry, SCRATCH_BYTES))
    fail_if(scratch.equals(0))
    job = k.call("ptr", "malloc", (threads * LINE_WORDS + _SHARES) * 8)
    fail_if(job.equals(0))
    header: dict[int, Index] = {word: get(entry, word) for word in range(ENTRY_WORDS)}
    header |= {THREADS: threads, _REFERENCES: threads, _JOINED: 0, _BUFFERS: buffers, _DONE: 0}
    header[_OPEN] = threads
    for word, value in header.items():
        put(job, word, value)
    for share in k.range(threads):
        put(job, share * LINE_WORDS + _SHARES, tasks * share // threads)
    _call_helpers(frame, job, threads - 1)
    add(job, _DONE, k.call("i64", "drain", job, scratch))
    # What is left are tasks under way, so this wait lasts one task at most.
    spins = Variable(k.lift(0))
    for loop in k.forever():
        loop.unless(watch(job, _DONE) < tasks)
        unit.spin_pause(k)
        spins.value += 1
        with k.when(spins.value > 4096):
            k.call("i32", "sched_yield")
    k.call("void", "release", job)
    k.leave(k.lift(True, "i1"))
    return k


def _thread_count(frame: IrValue, entry: IrValue) -> IrValue:
    k, pool = frame.k, frame.k.stack("i64")
    put(pool, 0, 0)
    with k.when(get(entry, THREADS) > 1):
        error = call_api(frame, _POOL_SIZE, get(frame, _CONTEXT), pool)
        with k.when(error.differs(0)):  # no pool: the caller works alone
            call_api(frame, _DESTROY_ERROR, error)
    allowed = k.min(get(IrValue(k, "ptr", "@settings"), 0, MOST_THREADS), get(pool, 0) + 1)
    most, at_hand = k.lift(k.min(get(entry, THREADS), allowed)), Variable(k.lift(1))
    for seat in _seats(most - 1):
        at_hand.value += watch(seat, 0).equals(_WAITING).cast("zext", "i64")
    return k.lift(k.min(most, k.max(get(entry, WOKEN_THREADS), at_hand.value)))


def _drain(unit: VectorUnit) -> IrFunction:
    """Run tasks until none is left, and give their number."""
    k = IrFunction(unit, "drain", ["ptr", "ptr"], "i64")
    job, scratch = k.parameters
    threads, tasks, me = get(job, THREADS), get(job, TASKS), add(job, _JOINED, 1)
    done = Variable(k.lift(0))
    put(scratch, 0, -1)  # a kernel notes here what its scratch still holds from the last task
    turn = Variable(me)
    # Were each worker to go through all shares, the cost would be the square of their number.
    for search in k.forever():
        search.unless((turn.value < me + threads) & (watch(job, _OPEN) > 0))
        share = turn.value % threads
        turn.value += 1
        counter, end = share * LINE_WORDS + _SHARES, (share + 1) * tasks // threads
        for loop in k.forever():
            loop.unless(watch(job, counter) < end)
            task = add(job, counter, 1)
            loop.unless(task < end)
            with k.when(task.equals(end - 1)):
                add(job, _OPEN, -1)
            function, buffers = (get(job, word, type="ptr") for word in (TASK_FUNCTION, _BUFFERS))
            k.call("void", function, buffers, scratch, task)
            done.value += 1
    unit.store_fence(k)
    shed_scratch(scratch, get(job, SCRATCH_BYTES))
    k.leave(done.value)
    return k


def _release(unit: VectorUnit) -> IrFunction:
    k = IrFunction(unit, "release", ["ptr"])
    with k.when(add(k.parameters[0], _REFERENCES, -1).equals(1)):
        k.call("void", "free", k.parameters[0])
    return k


def _worker(unit: VectorUnit) -> IrFunction:
    """It may start after the call has returned: it then finds no task, and drops the job."""
    k = IrFunction(unit, "worker", ["ptr"])
    current = Variable(k.parameters[0])
    for loop in k.forever():
        job, done = current.value, Variable(k.lift(0))
        _leave_core(get(job, _CALLERS_CORE))
        scratch = k.call("ptr", "scratch", get(job, SCRATCH_BYTES))
        with k.when(scratch.differs(0)):
            done.value = k.call("i64", "drain", job, scratch)
        seat = _take_seat(get(job, THREADS) - 1)  # before the next launch can come to look
        add(job, _DONE, done.value)
        k.call("void", "release", job)
        loop.unless(seat.differs(0))
        start = k.call("i64", "llvm.readcyclecounter")
        for spin in k.forever():
            spin.unless(watch(seat, 0).equals(_WAITING))
            waited = k.call("i64", "llvm.readcyclecounter") - start
            spin.unless(waited.compare("ult", "", unit.tick_rate(k) * _PATIENCE))
            unit.spin_pause(k)
        loop.unless(~exchange_if(seat, _WAITING, _EMPTY))
        current.value = k.emit("ptr", f"inttoptr {watch(seat, 0)} to ptr")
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
            allowed = get(mask, core // 64)
            for word in (allowed & ~(k.lift(1) << core % 64), allowed):
                put(mask, core // 64, word)
                k.call("i32", "sched_setaffinity", *arguments)


def _seats(count: IrValue) -> Iterator[IrValue]:
    k = count.k
    for number in k.range(k.min(count, _SEATS)):
        yield at(IrValue(k, "ptr", "@seats"), number * LINE_WORDS)


def _take_seat(helpers: IrValue) -> IrValue:
    """Null if as many wait already as such a job has `helpers`."""
    k = helpers.k
    own = Variable(k.lift(0, "ptr"))
    for seat in _seats(helpers):
        with k.when(own.value.equals(0)), k.when(watch(seat, 0).equals(_EMPTY)):
            own.value = k.select(exchange_if(seat, _EMPTY, _WAITING), seat, own.value)
    return own.value


def _call_helpers(frame: IrValue, job: IrValue, helpers: IrValue) -> None:
    """Those that wait, and XLA's pool for the rest."""
    k, missing = frame.k, Variable(helpers)
    put(job, _CALLERS_CORE, _core(k))
    for seat in _seats(helpers):
        with k.when(exchange_if(seat, _WAITING, job.cast("ptrtoint", "i64"))):
            missing.value -= 1
    for _ in k.range(missing.value):
        call_api(frame, _SCHEDULE, get(frame, _CONTEXT), IrValue(k, "ptr", "@worker"), job)
