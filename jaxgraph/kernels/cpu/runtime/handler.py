"""The one XLA FFI handler. It runs one kernel on XLA's buffers, or several with an arena.

Positions count 8-byte words, as in XLA's `ffi/api/c_api.h`.
"""

from jaxgraph.kernels.cpu.runtime import memory, scheduler
from jaxgraph.kernels.cpu.runtime.words import at, get, put
from jaxgraph.kernels.cpu.vector.ir import IrFunction, IrValue, Variable, VectorUnit, module

FFI_VERSION = (0, 3)

_EXTENSION, _ARGUMENTS, _RESULTS, _ATTRIBUTE_COUNT, _ATTRIBUTES = 1, 7, 12, 17, 20  # a call frame
_CREATE_ERROR = 6  # the API's function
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
# The attribute of a call that uses an arena. For each launch there follow its key, the number of
# its buffers, and a place for each: an offset in the arena, or from -1 down one of XLA's.
_ARENA_BYTES, _IS_FIRST, _IS_LAST, _LAUNCHES = range(4)
IN_TABLE = -1 << 32  # from here down, a place is in the table that the first argument holds
_MESSAGE = "jaxgraph: a generated kernel is not loaded, or has no memory to work in"


def handler_module(unit: VectorUnit) -> str:
    """XLA calls `handler`. Call `setup` once before, with two addresses.

    One is the kernel table's, and one that of the settings, which each launch reads.
    """
    own = _setup(unit), _poison(unit), _handler(unit)
    preamble = (
        f"{memory.GLOBALS}{scheduler.GLOBALS}@settings = internal global ptr null\n"
        f'@message = private constant [{len(_MESSAGE) + 1} x i8] c"{_MESSAGE}\\00"'
    )
    return module([*memory.functions(unit), *scheduler.functions(unit), *own], preamble)


def _setup(unit: VectorUnit) -> IrFunction:
    k = IrFunction(unit, "setup", ["ptr", "ptr"], "i32")
    put(IrValue(k, "ptr", "@kernels"), 0, k.parameters[0])
    put(IrValue(k, "ptr", "@settings"), 0, k.parameters[1])
    k.declarations["free"] = "declare void @free(ptr)"
    key, destructor = IrValue(k, "ptr", "@scratch_key"), IrValue(k, "ptr", "@free")
    k.leave(k.call("i32", "pthread_key_create", key, destructor))
    return k


def _handler(unit: VectorUnit) -> IrFunction:
    k = IrFunction(unit, "handler", ["ptr"], "ptr")
    (frame,), success = k.parameters, k.lift(0, "ptr")
    with k.when(get(frame, _EXTENSION).differs(0)):  # XLA asks for our version
        put(get(frame, _EXTENSION, 3, type="ptr"), 3, FFI_VERSION[0] | FFI_VERSION[1] << 32)
        k.leave(success)

    count, has_arena = (
        get(frame, _RESULTS) + get(frame, _ARGUMENTS),
        get(frame, _ATTRIBUTE_COUNT) > 1,
    )
    words, has_run = Variable(count), Variable(k.lift(False, "i1"))
    with k.when(has_arena):
        words.value += get(frame, _ATTRIBUTES, 1, 1)
    buffers = k.call("ptr", "malloc", words.value * 8)
    with k.when(buffers.differs(0)):
        _list_buffers(frame, buffers)
        with k.when(has_arena):
            has_run.value = _run_in_arena(frame, buffers, count)
        with k.when(~has_arena):
            has_run.value = k.call("i1", "launch", frame, get(frame, _ATTRIBUTES, 0, 1, 0), buffers)
    k.call("void", "free", buffers)
    with k.when(~has_run.value):
        k.leave(scheduler.call_api(frame, _CREATE_ERROR, IrValue(k, "ptr", "@message"), 13))
    k.leave(success)
    return k


def _list_buffers(frame: IrValue, buffers: IrValue) -> None:
    """The addresses of XLA's results, and then of its arguments."""
    k, results, arguments = frame.k, get(frame, _RESULTS), get(frame, _ARGUMENTS)
    for n in k.range(arguments):
        argument = get(frame, _ARGUMENTS + 2, n, type="ptr")
        put(buffers, results + n, get(argument, 3))
        with k.when(get(argument, 2, type="i32").equals(_U16)):
            put(buffers, results + n, get(argument, 3, 0))
    poisons = get(IrValue(k, "ptr", "@settings"), 0, scheduler.POISONING).differs(0)
    for n in k.range(results):
        result = get(frame, _RESULTS + 2, n, type="ptr")
        put(buffers, n, get(result, 3))
        with k.when(poisons | ((size := _bytes_of(result)) >= memory.HUGE_PAGE)):
            is_fresh = Variable(k.lift(1, "i1"))  # and not an operand that is updated in place
            for m in k.range(arguments):
                is_fresh.value &= get(buffers, results + m).differs(get(buffers, n))
            with k.when(is_fresh.value):
                memory.advise_huge_pages(get(result, 3, type="ptr"), size)
                with k.when(poisons):
                    k.call("void", "poison", result)


def _run_in_arena(frame: IrValue, buffers: IrValue, count: IrValue) -> IrValue:
    """Its address comes in the last of XLA's `count` buffers, and goes on in the first."""
    k, places = frame.k, get(frame, _ATTRIBUTES, 1, 2, type="ptr")
    arena, is_first = Variable(k.lift(0, "ptr")), get(places, _IS_FIRST).differs(0)
    with k.when(is_first):
        arena.value = k.call("ptr", "take_arena", get(places, _ARENA_BYTES))
    with k.when(~is_first):
        arena.value = get(buffers, count - 1, 0, type="ptr")
    put(get(buffers, 0, type="ptr"), 0, arena.value)
    has_run, word, own = (
        Variable(arena.value.differs(0)),
        Variable(k.lift(_LAUNCHES)),
        at(buffers, count),
    )
    for loop in k.forever():
        loop.unless(has_run.value & (word.value < get(frame, _ATTRIBUTES, 1, 1)))
        launch = at(places, word.value)
        for n in k.range(get(launch, 1)):
            place = get(launch, n + 2)
            put(own, n, arena.value.cast("ptrtoint", "i64") + place)
            with k.when((place < 0) & (place > IN_TABLE)):
                put(own, n, get(buffers, -place - 1))
            with k.when(place <= IN_TABLE):
                put(own, n, get(buffers, get(frame, _RESULTS), IN_TABLE - place))
        has_run.value = k.call("i1", "launch", frame, get(launch, 0), own)
        word.value += get(launch, 1) + 2
    with k.when(arena.value.differs(0) & (get(places, _IS_LAST).differs(0) | ~has_run.value)):
        k.call("void", "return_arena", arena.value, get(places, _ARENA_BYTES))
    return has_run.value


def _poison(unit: VectorUnit) -> IrFunction:
    """Spoil the memory of one of XLA's buffers."""
    k = IrFunction(unit, "poison", ["ptr"])
    (buffer,) = k.parameters
    data, size = get(buffer, 3, type="ptr"), _bytes_of(buffer)
    for dtype, (_, byte) in _POISONS.items():
        with k.when(get(buffer, 2, type="i32").equals(dtype)):
            k.call("ptr", "memset", data, k.lift(byte, "i32"), size)
    return k


def _bytes_of(buffer: IrValue) -> IrValue:
    """Of one of XLA's buffers. 0 for a type that kernels do not write."""
    k, dtype = buffer.k, get(buffer, 2, type="i32")
    bits = Variable(k.lift(0))
    for number, (width, _) in _POISONS.items():
        bits.value = k.select(dtype.equals(number), width, bits.value)
    for axis in k.range(get(buffer, 4)):
        bits.value *= get(buffer, 5, axis)
    return bits.value // 8
