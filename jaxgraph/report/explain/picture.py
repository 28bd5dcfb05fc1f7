"""The graph as SVG: a row for each kernel, in launch order, with its ops from left to right.

What goes through memory is drawn between the rows; what skips a row runs in a lane on the left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from jaxgraph.driver.explain.explanation import Explanation
from jaxgraph.driver.explain.fusion import Fusion, KernelInfo
from jaxgraph.graph import Op
from jaxgraph.report.explain import words
from jaxgraph.report.explain.markup import el, svg
from jaxgraph.report.explain.parameters import parameters
from jaxgraph.report.text import counted, figure, size

_CHAR, _LINE = 6.7, 14  # of the 11-pixel monospace font
_PAD, _GAP, _LANE = 9, 20, 9
_NAME_CHARS = 22
_INPUTS_SHOWN = 2


@dataclass(frozen=True)
class _Chip:
    op: Op
    inputs: list[str]  # the graph's inputs that it reads
    lines: list[str]
    x: float

    @property
    def width(self) -> float:
        return _width([*self.inputs, *self.lines]) + 2 * _PAD


def picture(explanation: Explanation, prefix: str) -> Element:
    """`prefix` makes the ids unique within a page."""
    return _Picture(explanation, prefix).draw()


class _Picture:
    def __init__(self, explanation: Explanation, prefix: str) -> None:
        self._explanation, self._fusion, self._prefix = explanation, explanation.fusion, prefix
        self._lanes = _assign_lanes(self._fusion)
        self._left = _LANE * (max(self._lanes.values(), default=-1) + 2) + 8
        self._y, self._right = 4.0, 0.0
        self._rows: list[tuple[float, float]] = []  # the top and bottom of each kernel

    def draw(self) -> Element:
        fusion = self._fusion
        shapes: list[Element] = []
        for kernel in fusion.kernels:
            if not kernel.number or fusion.kernels[kernel.number - 1].partition != kernel.partition:
                shapes += self._partition_heading(kernel.partition)
            shapes.append(self._kernel(kernel))
            shapes += self._results(kernel)
        tip = el("path", d="M0,0 L7,3.5 L0,7 z")
        box = {"markerWidth": 7, "markerHeight": 7, "refX": 7, "refY": 3.5}
        marker = el(
            "marker",
            tip,
            id=f"{self._prefix}tip",
            orient="auto",
            markerUnits="userSpaceOnUse",
            **box,
        )
        children = [el("defs", marker), *self._links(), *shapes]
        return svg(self._right + 4, self._y, "the graph by kernel", *children, class_="graph")

    def _note(self, text: str, style: str) -> Element:
        x = self._left + 2 * _GAP
        self._y += _LINE
        self._right = max(self._right, x + _width([text]))
        return el("text", text, x=x, y=self._y, class_=style)

    def _partition_heading(self, number: int) -> Iterator[Element]:
        fusion = self._fusion
        if len(fusion.partitions) == 1 and not fusion.transfers:
            return
        yield self._note(f"partition {number} on {fusion.partitions[number].device}", "strong")
        for move in fusion.transfers:
            if move.partition == number:
                text = f"transfer from {move.source} to {move.target}: tensor {move.tensor.id}"
                yield self._note(text, "transfer")
        self._y += _PAD

    def _kernel(self, kernel: KernelInfo) -> Element:
        title = f"kernel {kernel.number}  {kernel.label}"
        if profile := self._explanation.profile:
            ms, share = profile.kernels_ms[kernel.number], profile.share(kernel.number)
            title += f"  {figure(ms)} ms, {share:.1%}"
        chips, top = self._chips(kernel), self._y
        inputs = max((len(chip.inputs) for chip in chips), default=0)
        chips_top = top + _LINE + _PAD + (inputs * _LINE + _PAD if inputs else 0)
        chip_height = max((len(chip.lines) * _LINE + _PAD for chip in chips), default=0)
        arrows = list(self._fused_edges(chips, chips_top, chip_height))
        has_arcs = any("C" in arrow.attrib["d"] for arrow in arrows)
        self._y = chips_top + chip_height + (_PAD if chips else 0) + (_LINE if has_arcs else 0)
        ends = [self._left + _PAD + _width([title]), *(chip.x + chip.width for chip in chips)]
        right = max(ends) + _PAD
        self._right = max(self._right, right)
        self._rows.append((top, self._y))
        frame = {"x": self._left, "y": top, "width": right - self._left, "height": self._y - top}
        return el(
            "g",
            el("rect", el("title", words.traffic(kernel)), rx=6, class_="frame", **frame),
            el("text", title, x=self._left + _PAD, y=top + _LINE + 2, class_="strong"),
            *arrows,
            *(self._chip(kernel, chip, chips_top, chip_height) for chip in chips),
            id=f"{self._prefix}kernel-{kernel.number}",
            class_=f"kernel {kernel.category}",
        )

    def _chips(self, kernel: KernelInfo) -> list[_Chip]:
        fusion, chips, x = self._fusion, [], float(self._left + _PAD)
        for op in () if kernel.is_copy else words.shown([fusion.ops[i] for i in kernel.op_ids]):
            place = words.place(op)
            name = _end(words.name(op.name)) if place else words.name(op.name, _NAME_CHARS)
            lines = [f"{op.id} {op.kind}", name, _end(place)]
            lines += [_compact(op.outputs[0].type), words.role(fusion, kernel, op.id)]
            is_first = fusion.homes[op.id][0] is kernel
            inputs = _inputs(fusion, op) if is_first else []
            chips.append(_Chip(op, inputs, [line for line in lines if line], x))
            x += chips[-1].width + _GAP
        return chips

    def _chip(self, kernel: KernelInfo, chip: _Chip, top: float, height: float) -> Element:
        op, x = chip.op, chip.x + _PAD
        details = [f"{key}: {value}" for key, value in parameters(op)]
        details += [f"for {origin}" for origin in words.origins(op)]
        details += filter(None, [words.place(op)])
        group = el(
            "g",
            el("title", "\n".join([words.op_title(op), words.name(op.name), *details])),
            el("rect", x=chip.x, y=top, width=chip.width, height=height, rx=4),
            class_="op part" if words.role(self._fusion, kernel, op.id) else "op",
        )
        for n, line in enumerate(chip.lines, start=1):
            style = "strong" if n == 1 else "faint"
            group.append(el("text", line, x=x, y=top + n * _LINE, class_=style))
        for n, line in enumerate(reversed(chip.inputs)):
            group.append(el("text", line, x=x, y=top - _PAD - 3 - n * _LINE, class_="faint"))
        if chip.inputs:
            group.append(self._arrow(f"M{x + _PAD},{top - _PAD} V{top}", "fused"))
        return group

    def _fused_edges(self, chips: Sequence[_Chip], top: float, height: float) -> Iterator[Element]:
        writers = {t.id: n for n, chip in enumerate(chips) for t in chip.op.outputs}
        for n, reader in enumerate(chips):
            for m in sorted({writers[t.id] for t in reader.op.inputs if t.id in writers}):
                start, low = chips[m].x + chips[m].width, top + height
                if m == n - 1:
                    path = f"M{start},{top + height / 2} H{reader.x}"
                else:
                    start, end, bend = start - _GAP, reader.x + _GAP, low + 1.6 * _LINE
                    path = f"M{start},{low} C{start},{bend} {end - _GAP},{bend} {end},{low}"
                yield self._arrow(path, "fused")

    def _results(self, kernel: KernelInfo) -> Iterator[Element]:
        fusion = self._fusion
        for buffer in fusion.buffers:
            if buffer.writer == kernel.number:
                what = f"{words.content(fusion, buffer)}  {_compact(buffer.type)}"
                yield self._note(f"{what}  {size(buffer.nbytes)}", "memory")
        for tensor in fusion.graph.outputs:
            op = fusion.graph.producers.get(tensor.id)
            if op and fusion.homes[op.id][-1:] == (kernel,):
                yield self._note(f"output {tensor.id}  {_compact(tensor.type)}", "strong")
        self._y += _PAD

    def _links(self) -> Iterator[Element]:
        fusion = self._fusion
        devices = [fusion.partitions[kernel.partition].device for kernel in fusion.kernels]
        pairs = {(buffer.writer, reader) for buffer in fusion.buffers for reader in buffer.readers}
        for writer, reader in sorted(pairs):
            bottom, top = self._rows[writer][1], self._rows[reader][0]
            if reader == writer + 1:
                path = f"M{self._left + _GAP},{bottom} V{top}"
            else:
                lane = self._left - _LANE * (self._lanes[writer] + 2)
                path = f"M{self._left},{bottom - _PAD} H{lane} V{top + _PAD + 2} H{self._left}"
            yield self._arrow(path, "memory" if devices[writer] == devices[reader] else "transfer")

    def _arrow(self, path: str, style: str) -> Element:
        return el("path", d=path, class_=f"edge {style}", marker_end=f"url(#{self._prefix}tip)")


def _assign_lanes(fusion: Fusion) -> dict[int, int]:
    """For each kernel with a reader beyond the next row, the innermost lane that is free."""
    reach: dict[int, int] = defaultdict(int)
    for buffer in fusion.buffers:
        reach[buffer.writer] = max(reach[buffer.writer], *buffer.readers)
    lanes: dict[int, int] = {}
    busy_until: dict[int, int] = defaultdict(int)
    for writer, last in sorted(reach.items()):
        if last > writer + 1:
            lane = next(n for n in range(len(busy_until) + 1) if busy_until[n] <= writer)
            lanes[writer], busy_until[lane] = lane, last
    return lanes


def _inputs(fusion: Fusion, op: Op) -> list[str]:
    graph = fusion.graph
    given = [t for t in dict.fromkeys(op.inputs) if t.id not in graph.producers]
    variables = [t for t in given if t.role != "constant"]
    lines = [f"in {t.id} {_compact(t.type)}" for t in variables]
    if len(variables) > _INPUTS_SHOWN:
        lines = [counted(len(variables), "input")]
    constants = len(given) - len(variables)
    return [*lines, counted(constants, "constant")] if constants else lines


def _end(path: str) -> str:
    """The end of a scope or of a file's path says the most."""
    return path if len(path) <= _NAME_CHARS else f"...{path[3 - _NAME_CHARS :]}"


def _compact(tensor_type: str) -> str:
    return tensor_type.replace(" ", "")


def _width(lines: Sequence[str]) -> float:
    return _CHAR * max(map(len, lines))
