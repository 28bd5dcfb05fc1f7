"""Verbose lines in oneDNN's grammar, and the listener behind `JAXGRAPH_VERBOSE`."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from jaxgraph.compiler.events import Event
from jaxgraph.driver.environment import environment
from jaxgraph.driver.explain.info import EventInfo, OpInfo, describe
from jaxgraph.graph import GraphError, Tensor
from jaxgraph.report.text import figure, printable

PREFIX = "jaxgraph_verbose,v1,"
_TEMPLATE = (
    "operation,engine,partition_id,partition_kind,op_names,data_formats,logical_tensors,"
    "fpmath_mode,implementation,backend,exec_time"
)
_RUNS = {"exec", "transfer"}
_BOTH = {"compile", *_RUNS}
_EVENTS = {
    "1": _RUNS,
    "profile_exec": _RUNS,
    **dict.fromkeys(("2", "profile", "all"), _BOTH),
    "profile_create": {"compile"},
}


def verbose_line(info: EventInfo, timestamp: str = "") -> str:
    tensors = [
        *(f"in{n}_{_tensor(tensor)}" for n, tensor in enumerate(info.inputs)),
        *(f"out{n}_{_tensor(tensor)}" for n, tensor in enumerate(info.outputs)),
    ]
    fields = [
        f"{PREFIX}{timestamp}graph",
        info.event,
        info.engine,
        str(info.partition_id),
        info.kind,
        ";".join(re.sub("[,;]", "_", printable(op.name)) for op in info.ops),
        _formats(info.ops),
        " ".join(tensors),
        f"fpm:{info.fpmath.mode}{':true' if info.fpmath.apply_to_int else ''}",
        info.impl,
        "xla_backend",
        f"{info.ms:g}",
    ]
    return ",".join(fields)


def verbose_block(info: EventInfo) -> RenderableType:
    """The same facts as `verbose_line`, laid out for a person."""
    if info.event == "transfer":
        (tensor,) = info.inputs
        facts = f"tensor {tensor.id}: {tensor.type}, {info.engine}, {figure(info.ms)} ms"
        return Text.assemble(("  transfer ", "cyan"), facts)
    title = Text.assemble(
        (f"  {info.event} ", "cyan"),
        f"partition {info.partition_id} on {info.engine}, ",
        (info.kind, "bold"),
        f", {figure(info.ms)} ms",
    )
    lines = [
        f"    impl {info.impl}, fpmath {info.fpmath.mode}",
        f"    ops  {', '.join(printable(op.name) for op in info.ops)}",
    ]
    for side, tensors in (("in ", info.inputs), ("out", info.outputs)):
        lines += [f"    {side}  {t.id}: {t.type} strides {list(t.strides or ())}" for t in tensors]
    return Group(title, Text("\n".join(lines), style="dim"))


class VerbosePrinter:
    """Prints the events that a value of `ONEDNN_VERBOSE` asks for, after a header."""

    def __init__(self, setting: str, timestamps: bool) -> None:
        self.kinds = _selected_kinds(setting)
        self._timestamps, self._started = timestamps, False

    def __call__(self, event: Event) -> None:
        if event.kind not in self.kinds:
            return
        lines = [] if self._started else self._header()
        self._started = True
        timestamp = f"{time.time() * 1e3 - event.ms:.6f}," if self._timestamps else ""
        lines.append(verbose_line(describe(event), timestamp))
        sys.stdout.write("".join(f"{line}\n" for line in lines))  # one write, so threads don't mix
        sys.stdout.flush()

    def _header(self) -> list[str]:
        facts = environment()
        versions = " ".join(f"{name} {facts[name]}" for name in ("jax", "jaxlib", "llvmlite"))
        return [
            f"{PREFIX}info,jaxgraph v{facts['jaxgraph']} ({versions})",
            f"{PREFIX}info,cpu,runtime:XLA,nthr:{facts['cores']}",
            f"{PREFIX}info,cpu,isa:{facts['cpu_target']}",
            f"{PREFIX}info,graph,backend,0:xla_backend",
            f"{PREFIX}graph,info,template:{'timestamp,' * self._timestamps}{_TEMPLATE}",
        ]


def _selected_kinds(setting: str) -> set[str]:
    """Other items, such as `warn` and `dispatch`, select messages that have no counterpart here."""
    kinds: set[str] = set()
    for item in map(str.strip, setting.split(",")):
        if item.lower() in ("0", "none"):
            kinds.clear()
        elif item.startswith("filter=") and not _admits_graph(item.removeprefix("filter=")):
            return set()
        kinds |= _EVENTS.get(item.lower(), set())
    return kinds


def _admits_graph(pattern: str) -> bool:
    try:
        return re.search(pattern, "graph") is not None
    except re.error as error:
        raise GraphError(f"bad filter {pattern!r}: {error}", source="JAXGRAPH_VERBOSE") from None


def _tensor(tensor: Tensor) -> str:
    dims, strides = "x".join(map(str, tensor.shape)), "s".join(map(str, tensor.strides or ()))
    return f"{tensor.dtype}:{tensor.id}:strided:{tensor.role}:{dims}:{strides}"


def _formats(ops: Sequence[OpInfo]) -> str:
    data, filters = [op.data_format for op in ops], [op.weights_format for op in ops]
    text = f"data:{';'.join(data)} " if any(data) else ""
    if any(filters):
        text += f"filter:{';'.join(filters)}{' ' if filters[-1] else ';'}"
    return text
