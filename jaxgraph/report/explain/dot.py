"""The optimised graph as Graphviz records, with a cluster for each kernel."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxgraph.driver.explain.explanation import Explanation
from jaxgraph.driver.explain.fusion import KernelInfo
from jaxgraph.driver.explain.reading import UNUSED
from jaxgraph.graph import GraphError, Op, Tensor
from jaxgraph.graph.editing import fresh_ids
from jaxgraph.graph.files import write_atomically
from jaxgraph.report.explain import words
from jaxgraph.report.explain.parameters import parameters
from jaxgraph.report.files import require_replaceable
from jaxgraph.report.text import figure

_RENDERED = (".svg", ".png")


def check_dot_target(path: Path) -> None:
    """Refuse, before any work is done, a file that `write_dot` could not or should not write."""
    require_replaceable(path, "--dot")
    if path.suffix.lower() in _RENDERED and not shutil.which("dot"):
        hint = "install Graphviz, or name a .dot file"
        raise GraphError("drawing it needs Graphviz's `dot`", hint=hint, source=str(path))


def write_dot(explanation: Explanation, path: Path) -> None:
    """A name that ends in `.svg` or `.png` gets the picture instead of its source."""
    check_dot_target(path)
    content, suffix = to_dot(explanation).encode(), path.suffix.lower()
    if suffix in _RENDERED:
        done = subprocess.run(["dot", f"-T{suffix[1:]}"], input=content, capture_output=True)
        if done.returncode:
            cause = f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}"
            raise GraphError(cause, source=str(path))
        content = done.stdout
    write_atomically(path, content)


def to_dot(explanation: Explanation) -> str:
    drawing = _Drawing(explanation)
    lines = [
        'node [shape="record"];',
        'edge [fontsize=8 fontcolor="blue" fontname="arial-bold"];',
        *drawing.nodes(),
        *drawing.edges(),
    ]
    return "digraph Optimized {\n" + "".join(f"{line}\n" for line in _indented(lines)) + "}\n"


class _Drawing:
    """A node lies in one cluster only, so an op's record goes where most of its work is done."""

    def __init__(self, explanation: Explanation) -> None:
        self._explanation, self._fusion = explanation, explanation.fusion
        self._graph = graph = explanation.fusion.graph
        self._home = {
            op_id: max(kernels, key=lambda kernel: (kernel.flops, kernel.number))
            for op_id, kernels in self._fusion.homes.items()
            if kernels
        }
        self._devices = {i: part.device for part in self._fusion.partitions for i in part.op_ids}
        free_ids = fresh_ids(graph)[0]
        self._inputs = {t.id: next(free_ids) for t in graph.inputs}
        self._outputs = {t.id: next(free_ids) for t in graph.outputs}
        self._sources = self._inputs | {i: op.id for i, op in graph.producers.items()}
        self._kernel_nodes = {kernel.number: op_id for op_id, kernel in self._home.items()}
        self._stand_ins = {
            kernel.number: next(free_ids)
            for kernel in self._fusion.kernels
            if kernel.number not in self._kernel_nodes
        }

    def nodes(self) -> Iterator[str]:
        for tensor in self._graph.inputs:
            kind = "Constant" if tensor.role == "constant" else "Input"
            yield _port(self._inputs[tensor.id], kind, tensor)
        for kernel in self._fusion.kernels:
            yield f"subgraph cluster_{kernel.number} {{"
            yield from _indented(self._cluster(kernel))
            yield "}"
        removed = [(self._fusion.ops[op_id], why) for op_id, why in self._fusion.removed.items()]
        removed += [(each.op, UNUSED) for each in self._fusion.rewritten if not each.op_ids]
        for op, why in removed:
            yield self._op(op, [("Removed", why.partition(":")[0])], "dashed")
        for tensor in self._graph.outputs:
            yield _port(self._outputs[tensor.id], "Output", tensor)

    def edges(self) -> Iterator[str]:
        moves = {(move.tensor.id, move.target): move for move in self._fusion.transfers}
        slots = [(tensor, op.id) for op in self._graph.ops for tensor in op.inputs]
        slots += [(tensor, self._outputs[tensor.id]) for tensor in self._graph.outputs]
        for tensor, node in slots:
            label, style = f"[{','.join(map(str, tensor.shape))}]", ""
            if move := moves.get((tensor.id, self._devices.get(node, ""))):
                label += f" transfer {move.source} to {move.target}"
                style = ' color="red" fontcolor="red" penwidth=2'
            yield f"{self._sources[tensor.id]} -> {node} [label=< {label} >{style}];"
        nodes = self._kernel_nodes | self._stand_ins
        for buffer in self._fusion.buffers:
            for reader in buffer.readers:
                if reader in self._stand_ins or buffer.writer in self._stand_ins:
                    yield f'{nodes[buffer.writer]} -> {nodes[reader]} [style="dotted"];'

    def _cluster(self, kernel: KernelInfo) -> Iterator[str]:
        device = self._fusion.partitions[kernel.partition].device
        title = f"kernel {kernel.number}: {kernel.label}\\npartition {kernel.partition} on {device}"
        if profile := self._explanation.profile:
            title += f", {figure(profile.kernels_ms[kernel.number])} ms"
        elsewhere = [i for i in kernel.op_ids if self._home[i] is not kernel]
        if elsewhere:
            title += f"\\n{'for' if kernel.is_copy else 'with part of'} "
            title += words.listed("op", elsewhere)
        fill = {"copy": "#fdf3dc", "xla": "#e8f0fb", "own": "#e6f5ec"}[kernel.category]
        yield f'label="{title}"; style="rounded,filled"; fillcolor="{fill}"; color="gray60";'
        for op_id in kernel.op_ids:
            if op_id not in elsewhere:
                yield self._op(self._fusion.ops[op_id])
        if kernel.number in self._stand_ins:
            yield f'{self._stand_ins[kernel.number]} [shape="plaintext" label="{kernel.name}"];'

    def _op(self, op: Op, first: Sequence[tuple[str, str]] = (), style: str = "") -> str:
        backend = ""
        if kernel := self._home.get(op.id):
            backend = f"{self._fusion.partitions[kernel.partition].device} {kernel.impl}"
        last = [("LayerName", op.name), ("LayerType", op.kind), ("BackendID", backend)]
        origins = [("For", origin) for origin in words.origins(op)]
        inside = [("Inside", each.impl) for each in self._fusion.bodies.get(op.id, ())]
        about = [*inside, *origins, ("Source", words.place(op))]
        fields = [("OpID", str(op.id)), *first, *parameters(op), *about, *last]
        return _record(op.id, op.kind, fields, style)


def _port(node: int, kind: str, tensor: Tensor) -> str:
    fields = [("TensorID", str(tensor.id)), ("DataType", tensor.dtype.value)]
    return _record(node, kind, [*fields, ("LayerName", tensor.name), ("LayerType", kind)])


def _record(node: int, title: str, fields: Iterable[tuple[str, str]], style: str = "") -> str:
    body = "".join(f"{_escape(key)} : {_escape(value)}\\l" for key, value in fields if value)
    styled = f' style="{style}"' if style else ""
    return f'{node} [label="{{{_escape(title)}|{body}}}"{styled}];'


def _escape(text: str) -> str:
    """Graphviz reads HTML entities in a label, too."""
    return re.sub(r'([\\{}|<>"])', r"\\\1", words.name(text)).replace("&", "&amp;")


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)
