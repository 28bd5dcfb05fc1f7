"""Records of 8-byte words, as the runtime's own code reads and writes them."""

from jaxgraph.kernels.cpu.vector.ir import Index, IrValue

LINE_WORDS = 8


def at(base: IrValue, word: Index) -> IrValue:
    return base.k.emit("ptr", f"getelementptr i64, {base}, {base.k.lift(word)}")


def get(base: IrValue, *path: Index, type: str = "i64") -> IrValue:
    """Follow pointers along `path`, and load the last word as `type`."""
    for word in path[:-1]:
        base = get(base, word, type="ptr")
    return base.k.emit(type, f"load {type}, {at(base, path[-1])}")


def put(base: IrValue, word: Index, value: Index) -> None:
    base.k.do(f"store {base.k.lift(value)}, {at(base, word)}")


def add(base: IrValue, word: Index, amount: Index) -> IrValue:
    return base.k.emit("i64", f"atomicrmw add {at(base, word)}, {base.k.lift(amount)} acq_rel")


def watch(base: IrValue, word: Index) -> IrValue:
    return base.k.emit("i64", f"load atomic i64, {at(base, word)} acquire, align 8")


def exchange_if(word: IrValue, old: Index, new: Index) -> IrValue:
    """Whether the word held `old`, and so has changed."""
    k = word.k
    pair = k.emit("{i64, i1}", f"cmpxchg {word}, {k.lift(old)}, {k.lift(new)} acq_rel acquire")
    return k.emit("i1", f"extractvalue {pair}, 1")
