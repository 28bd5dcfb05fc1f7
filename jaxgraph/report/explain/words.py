"""Phrases that the tree and the page share. They are plain text: each view escapes them."""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from jaxgraph.driver.explain.ablation import Ablation
from jaxgraph.driver.explain.explanation import Explanation
from jaxgraph.driver.explain.fusion import Buffer, Fusion, KernelInfo, Rewritten
from jaxgraph.driver.explain.reading import UNUSED
from jaxgraph.driver.explain.sources import InnerKernel, file_and_line, locations
from jaxgraph.driver.timing.rounds import CONFIDENCE
from jaxgraph.graph import Op
from jaxgraph.kernels.candidate import XLA
from jaxgraph.report.text import counted, figure, operations, printable, size

MAX_NAME = 200
_MOST_CODE, _MOST_ORIGINS = 80, 2
_CLOSE = 0.15  # how far the kernels' sum may lie from the whole without a remark


class Grid(NamedTuple):
    """A table. The columns from `first_number` on hold figures."""

    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    first_number: int


def name(text: str, limit: int = MAX_NAME) -> str:
    text = printable(text[: limit + 1])
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def op_title(op: Op) -> str:
    return f"op {op.id} {op.kind}"


def origins(op: Op) -> list[str]:
    """The user's ops that a pass turned into this one. A JAX function's go by their scopes."""
    replaced = [x for x in op.origins if x.passes]
    if len(replaced) <= _MOST_ORIGINS or not locations(op):
        return [f"op {x.id} {x.kind} {name(x.name)}".rstrip() for x in replaced]
    scopes = Counter(x.name.rpartition("/")[0] for x in replaced)
    return [counted(n, "op") + (f" of {name(x)}" if x else "") for x, n in scopes.items()]


def place(op: Op) -> str:
    """Where a JAX function has it, as in `model.py:12,14`."""
    files = defaultdict(list)
    for file, line in sorted(map(file_and_line, locations(op))):
        files[file].append(str(line))
    return " ".join(f"{_file(file)}:{','.join(lines)}" for file, lines in files.items())


def _file(file: str) -> str:
    with suppress(OSError, ValueError):
        file = str(Path(file).relative_to(Path.cwd()))
    return name(file)


def line_grid(fusion: Fusion) -> Grid:
    rows = []
    for each in fusion.lines:
        file, line = file_and_line(each.location)
        code = name(linecache.getline(file, line).strip(), _MOST_CODE)
        rows.append((f"{_file(file)}:{line}", _spans(each.generated), _spans(each.xla), code))
    return Grid(("line", "generated", "XLA's", "code"), rows, first_number=4)


def _spans(numbers: Sequence[int]) -> str:
    """Ascending numbers, as in `0-3 7`."""
    runs = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return " ".join(f"{x[0]}-{x[-1]}" if len(x) > 1 else str(x[0]) for x in spans)


def shown(ops: Sequence[Op]) -> Sequence[Op]:
    """A kernel's ops without its numbers, unless it has nothing else."""
    return [op for op in ops if op.inputs] or ops


def inside(fusion: Fusion, kernel: KernelInfo, op_id: int) -> Sequence[InnerKernel]:
    """What a loop or a branch runs, under the one of its kernels that holds the bodies."""
    homes = fusion.homes[op_id]
    main = next((each for each in homes if each.has_bodies), homes[-1])
    return fusion.bodies.get(op_id, ()) if kernel is main else ()


def listed(noun: str, numbers: Iterable[int]) -> str:
    texts = [str(number) for number in numbers]
    return f"{noun}{'s' * (len(texts) != 1)} {', '.join(texts)}"


def summary(fusion: Fusion) -> str:
    ops = counted(len(fusion.graph.as_written.ops), "op")
    kernels = counted(len(fusion.kernels), "kernel")
    return f"{ops}, {counted(len(fusion.partitions), 'partition')}, {kernels}"


def traffic(kernel: KernelInfo) -> str:
    moved = f"reads {size(kernel.bytes_read)}, writes {size(kernel.bytes_written)}"
    return f"{moved}, {operations(kernel.flops)}" if kernel.flops else moved


def role(fusion: Fusion, kernel: KernelInfo, op_id: int) -> str:
    """How a kernel holds an op, unless it holds all of it and no other kernel does."""
    if kernel.number in fusion.recomputed.get(op_id, ()):
        return "repeats work"
    return "part" if len(fusion.homes[op_id]) > 1 else ""


def content(fusion: Fusion, buffer: Buffer) -> str:
    if buffer.tensor_id is not None:
        return f"tensor {buffer.tensor_id}"
    if fusion.kernels[buffer.writer].is_copy:
        return "a copy"
    return f"inside {listed('op', buffer.op_ids)}" if buffer.op_ids else "a temporary"


def findings(fusion: Fusion) -> dict[str, list[str]]:
    """Under each heading, its lines."""
    through = f"through memory: {size(sum(buffer.nbytes for buffer in fusion.buffers))}"
    passed_over = list(_by_reason(fusion, _passed_over(fusion)))
    declined = {i: why for i, why in fusion.declined.items() if i not in fusion.bodies}
    rewritten = list(_raised(fusion) if fusion.lines else map(_fate, fusion.rewritten))
    return {
        through if fusion.buffers else "through memory": [
            f"{content(fusion, buffer)}  {buffer.type}  {size(buffer.nbytes)}, "
            f"from kernel {buffer.writer} to {listed('kernel', buffer.readers)}"
            for buffer in fusion.buffers
        ],
        "copies that XLA added": [
            f"kernel {kernel.number}  {size(kernel.bytes_written)}"
            + (f", for {listed('op', kernel.op_ids)}" if kernel.op_ids else "")
            for kernel in fusion.kernels
            if kernel.is_copy
        ],
        **({"ops rewritten": rewritten} if rewritten else {}),
        "ops removed": list(_by_reason(fusion, fusion.removed)),
        "ops computed twice, in whole or in part": [
            f"{op_title(fusion.ops[op_id])}  in {listed('kernel', numbers)}"
            for op_id, numbers in sorted(fusion.recomputed.items())
        ],
        "generated kernels declined": list(_by_reason(fusion, declined)),
        **({"other kernels declined": passed_over} if passed_over else {}),
    }


def _passed_over(fusion: Fusion) -> dict[int, str]:
    """By op id, why other kernels than the one that took it could not."""
    reasons = {
        op_id: [f"{each.name}, as {each.reason}" for each in choice.losers if each.is_worth_telling]
        for op_id, choice in fusion.choices.items()
        if choice.winner != XLA
    }
    return {op_id: "; ".join(each) for op_id, each in reasons.items() if each}


def _fate(rewritten: Rewritten) -> str:
    title = f"{op_title(rewritten.op)}  {name(rewritten.op.name)}".rstrip()
    if not rewritten.op_ids:
        return f"{title}: {UNUSED}"
    return f"{title}: now in {listed('op', rewritten.op_ids)}, by {', '.join(rewritten.passes)}"


def _raised(fusion: Fusion) -> Iterator[str]:
    """A line for each new op, since a JAX user knows the many old ones only as a call."""
    for op in fusion.graph.ops:
        if passes := dict.fromkeys(each for origin in op.origins for each in origin.passes):
            title = f"{op_title(op)}  {place(op)}".rstrip()
            yield f"{title}: for {', '.join(origins(op))}, by {', '.join(passes)}"


def _by_reason(fusion: Fusion, reasons: Mapping[int, str]) -> Iterator[str]:
    groups = defaultdict(list)
    for op_id, reason in reasons.items():
        if fusion.ops[op_id].inputs:  # a number has no work to account for
            groups[fusion.ops[op_id].kind, reason].append(op_id)
    for (kind, reason), op_ids in groups.items():
        yield f"{listed('op', op_ids)} {kind}: {printable(reason)}"


def memory(fusion: Fusion) -> str:
    text = f"peak temporary memory: {size(fusion.temp_bytes)}"
    if fusion.handover_bytes:
        text += f", and {size(fusion.handover_bytes)} handed between partitions"
    return text


def timing_cells(explanation: Explanation, kernel: KernelInfo) -> tuple[str, ...]:
    """One for each of `TIMING_HEADINGS`."""
    profile, standing = explanation.profile, explanation.standing(kernel)
    if profile is None or standing is None:
        return ("",) * len(TIMING_HEADINGS)
    bound = standing.dtype if standing.bound == "compute" else standing.bound
    return (
        figure(profile.kernels_ms[kernel.number]),
        f"{profile.share(kernel.number):.1%}",
        figure(standing.gflops),
        figure(standing.gbytes_per_s),
        f"{standing.fraction:.0%} {bound}",
    )


TIMING_HEADINGS = ("ms", "share", "GFLOP/s", "GB/s", "of roofline")


def profile_remarks(explanation: Explanation) -> Iterator[str]:
    fusion, profile = explanation.fusion, explanation.profile
    if profile is None:
        return
    yield (
        f"kernels add up to {figure(profile.total_ms)} ms, "
        f"{profile.total_ms / profile.whole_ms:.0%} of a whole run ({figure(profile.whole_ms)} ms)"
    )
    if abs(profile.total_ms / profile.whole_ms - 1) > _CLOSE:
        yield "the gap is the cost of dispatch and of the profiler, or the machine is busy"
    if profile.launches != len(fusion.kernels):
        yield f"the profiler saw {profile.launches:,} launches: a loop counts as one kernel here"
    for device, roofline in explanation.rooflines.items():
        peaks = (f"{figure(peak)} GFLOP/s in {dtype}" for dtype, peak in roofline.gflops.items())
        yield (
            f"roofline of {device}: {', '.join(peaks)}; "
            f"{figure(roofline.gbytes_per_s)} GB/s over {size(roofline.footprint_bytes)}"
        )
    above = defaultdict(list)
    for kernel in fusion.kernels:
        if (standing := explanation.standing(kernel)) and standing.fraction > 1.005:
            above[_why_above(kernel, standing.bound)].append(kernel.number)
    for why, numbers in above.items():
        yield f"over 100% in {listed('kernel', numbers)}: {why}"


def _why_above(kernel: KernelInfo, bound: str) -> str:
    if bound == "memory":
        return "data in a nearer cache, or an operand that is read only in part"
    if any(form in kernel.impl for form in ("winograd", "paired", "strassen")):
        return "operations are counted for the direct form, and the fast forms do fewer"
    if "attention" in kernel.impl:
        return "operations are counted for all scores, and blocks that are masked out are skipped"
    return "it beat the product that measured the peak"


def ablation_grid(fusion: Fusion, ablations: Iterable[Ablation]) -> Grid:
    graph, rows = fusion.graph, []
    for each in ablations:
        writer, gain = graph.producers[each.tensor.id], each.gain
        readers = ", ".join(f"{op.id} {op.kind}" for op in graph.consumers[each.tensor.id])
        interval = f" ({gain.interval[0]:.2f}-{gain.interval[1]:.2f})" if gain.interval else ""
        saved_ms = each.cut_ms - each.fused_ms
        rows.append(
            (
                str(each.tensor.id),
                f"{writer.id} {writer.kind} -> {readers}",
                f"{each.kernels - len(fusion.kernels):+}",
                f"{'-' * (saved_ms < 0)}{figure(abs(saved_ms))}",
                f"{gain.value:.2f}x{interval}",
                "within noise" if gain.within_noise else "" if gain.value > 1 else "cut is faster",
            )
        )
    worth = f"worth ({CONFIDENCE:.0%} CI)"
    return Grid(("tensor", "edge", "kernels", "saves ms", worth, ""), rows, first_number=2)
