"""Have XLA keep a partition's intermediates in buffers that last from one run to the next.

XLA allocates its temporary memory for each run, and a large block comes as fresh pages every time.
But it puts an intermediate in a result's buffer if that result is written only later. So the
partition gets further results, donated like the others, which a last kernel claims to write.
"""

from collections import defaultdict

import jax

from jaxgraph.compiler import hlo

FRESH_BYTES = 31 << 20  # glibc learns to reuse the memory of smaller blocks
_LEAST_BYTES = 64 << 10  # smaller intermediates stay in XLA's block


def sizes_for(compiled: jax.stages.Compiled) -> tuple[int, ...]:
    """The bytes of each buffer that an executable on the CPU should get. Mostly there are none."""
    memory = compiled.memory_analysis()
    if not (memory and memory.temp_size_in_bytes >= FRESH_BYTES):
        return ()
    return tuple(_buffer_sizes(*hlo.parse(compiled.as_text() or "")))


def _buffer_sizes(name: str, computations: hlo.Computations) -> list[int]:
    """Buffers enough for a computation's intermediates, if each holds one at a time."""
    buffers: list[tuple[int, list[range]]] = []
    for size, life in sorted(_lives(name, computations), key=lambda each: -each[0]):
        for _, taken in reversed(buffers):  # like XLA, take the smallest that is free
            if all(life.stop <= other.start or other.stop <= life.start for other in taken):
                taken.append(life)
                break
        else:
            buffers.append((size, [life]))
    return [size for size, _ in buffers]


def _lives(name: str, computations: hlo.Computations) -> list[tuple[int, range]]:
    """The size of each large intermediate, and the positions in the schedule that need it."""
    body, lives = computations[name], []
    writers: dict[str, set[int]] = defaultdict(set)  # of the memory that an instruction stands for
    last_read: dict[int, int] = {}
    results: set[int] = set()
    for position, instruction in enumerate(body):
        read = {writer for operand in instruction.operands for writer in writers[operand]}
        writers[instruction.name] = read if instruction.opcode in hlo.FREE else {position}
        last_read |= dict.fromkeys(read | writers[instruction.name], position)
        if instruction.is_root:
            results = {n for n in writers[instruction.name] if len(body[n].arrays) == 1}
        if instruction.opcode in ("call", "while", "conditional"):
            inner = (_buffer_sizes(callee, computations) for callee in instruction.callees)
            lives += [(size, range(position, position + 1)) for sizes in inner for size in sizes]
    for first, last in last_read.items():
        if first not in results:
            lives += [(array.nbytes, range(first, last + 1)) for array in body[first].arrays]
    return [(size, life) for size, life in lives if size >= _LEAST_BYTES]
