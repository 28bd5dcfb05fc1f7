"""An explanation on a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from jaxgraph.driver.explain.explanation import Explanation
from jaxgraph.driver.explain.fusion import KernelInfo
from jaxgraph.graph import Op
from jaxgraph.report.explain import words
from jaxgraph.report.text import printable, size

_COLOURS = {"copy": "yellow", "xla": "cyan", "own": "green"}


def print_explanation(console: Console, explanation: Explanation) -> None:
    console.print(render(explanation))


def render(explanation: Explanation) -> RenderableType:
    return Group(*_blocks(explanation))


def profile_block(explanation: Explanation) -> RenderableType:
    """The kernels by their time, slowest first."""
    profile = explanation.profile
    kernels = sorted(
        explanation.fusion.kernels, key=lambda k: -profile.kernels_ms[k.number] if profile else 0
    )
    rows = [
        (
            f"{kernel.number} {kernel.label}",
            " ".join(map(str, kernel.op_ids)),
            *words.timing_cells(explanation, kernel),
        )
        for kernel in kernels
    ]
    table = _table(words.Grid(("kernel", "ops", *words.TIMING_HEADINGS), rows, first_number=2))
    return _section("where the time goes", table, *words.profile_remarks(explanation))


def _blocks(explanation: Explanation) -> Iterator[RenderableType]:
    fusion = explanation.fusion
    yield _tree(explanation)
    yield Text()
    if fusion.lines:
        yield _section("the kernels of each line", _table(words.line_grid(fusion)))
    for heading, lines in words.findings(fusion).items():
        yield _section(heading, *lines) if lines else Text(f"{heading}: none", "dim")
    yield Text(words.memory(fusion), "bold")
    if explanation.profile:
        yield Text()
        yield profile_block(explanation)
    if explanation.ablations is not None:
        grid = words.ablation_grid(fusion, explanation.ablations)
        yield Text()
        yield _section(
            "what each fusion is worth: the time with that edge cut, over the time without",
            _table(grid) if grid.rows else "no edge is fused",
        )
    for note in explanation.notes:
        yield Text(f"note: {printable(note)}")


def _tree(explanation: Explanation) -> Tree:
    fusion = explanation.fusion
    title = Text.assemble((printable(explanation.case), "bold"), f"  ({words.summary(fusion)})")
    tree = Tree(title, guide_style="dim")
    branches = [
        tree.add(Text(f"partition {part.number} on {part.device}", "bold magenta"))
        for part in fusion.partitions
    ]
    for move in fusion.transfers:
        tensor = f"tensor {move.tensor.id}  {move.tensor.type}  {size(move.tensor.nbytes)}"
        line = f"transfer from {move.source} to {move.target}: {tensor}"
        branches[move.partition].add(Text(line, "red"))
    for kernel in fusion.kernels:
        branch = branches[kernel.partition].add(_kernel_line(kernel))
        for op in () if kernel.is_copy else words.shown([fusion.ops[i] for i in kernel.op_ids]):
            leaf = branch.add(_op_line(op, words.role(fusion, kernel, op.id)))
            for inner in words.inside(fusion, kernel, op.id):
                style = _COLOURS["xla" if inner.impl == "xla" else "own"]
                twig = leaf.add(Text.assemble("inside: ", (inner.impl, f"bold {style}")))
                for each in words.shown(inner.ops):
                    twig.add(_op_line(each))
    return tree


def _kernel_line(kernel: KernelInfo) -> Text:
    return Text.assemble(
        f"kernel {kernel.number} ",
        (kernel.label, f"bold {_COLOURS[kernel.category]}"),
        f"  {words.traffic(kernel)}",
        (f"  %{kernel.name}", "dim"),
    )


def _op_line(op: Op, role: str = "") -> Text:
    origins, place = words.origins(op), words.place(op)
    return Text.assemble(
        words.op_title(op),
        (f"  {words.name(op.name)}" if op.name else "", "italic"),
        (f"  {place}" if place else "", "magenta"),
        (f"  -> {', '.join(f'{t.id}: {t.type}' for t in op.outputs)}", "dim"),
        (f"  ({role})" if role else "", "yellow"),
        (f"  (for {', '.join(origins)})" if origins else "", "blue"),
    )


def _section(heading: str, *body: Table | str) -> RenderableType:
    indented = (Text(f"  {b}") if isinstance(b, str) else Padding.indent(b, 2) for b in body)
    return Group(Text(heading, "bold"), *indented)


def _table(grid: words.Grid) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), pad_edge=False, header_style="cyan")
    for n, heading in enumerate(grid.headings):
        is_number = n >= grid.first_number
        table.add_column(
            heading,
            justify="right" if is_number else "left",
            overflow="fold",
            no_wrap=is_number or n == 0,
        )
    for row in grid.rows:
        table.add_row(*map(Text, row))
    return table
