"""The files and lines behind `JAXGRAPH_GRAPH_DUMP`. Files go to the working directory."""

from __future__ import annotations

import hashlib
import sys
from dataclasses import replace
from pathlib import Path

from jaxgraph.compiler import Executable
from jaxgraph.driver.explain.info import subgraph
from jaxgraph.graph import Graph, GraphError, serialize
from jaxgraph.graph.files import write_atomically
from jaxgraph.report.text import printable
from jaxgraph.report.verbose import PREFIX

_MODES = ("graph", "subgraph", "pattern")


class Dumper:
    """Dumps each new executable as a value of `ONEDNN_GRAPH_DUMP` asks."""

    def __init__(self, setting: str) -> None:
        self.modes: set[str] = set()
        for item in map(str.strip, setting.lower().split(",")):
            self.modes = self.modes | {item} if item in _MODES else set()

    def __call__(self, executable: Executable) -> None:
        if self.modes - {"pattern"}:
            self._write_files(executable)
        if "pattern" in self.modes:
            print("\n".join(_pattern_lines(executable)), flush=True)

    def _write_files(self, executable: Executable) -> None:
        try:
            serialize.to_dict(executable.graph)
        except GraphError as error:  # it has an opaque op, which should not stop the compile
            print(f"note: no dump: {printable(error.cause)}", file=sys.stderr)
            return
        if "graph" in self.modes:
            name = _save("graph-", executable.graph)
            annotated = serialize.to_json(_partitioning(executable))
            write_atomically(Path(f"{name}-partitioning.json"), annotated)
        for partition in executable.partitions:
            if "subgraph" in self.modes and partition.ops:
                _save(f"graph-{partition.id}-", subgraph(partition))


def _save(prefix: str, graph: Graph) -> str:
    """Name the file after its content, so that no other graph or process overwrites it."""
    text = serialize.to_json(graph)
    name = f"{prefix}{int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])}"
    write_atomically(Path(f"{name}.json"), text)
    return name


def _partitioning(executable: Executable) -> Graph:
    """Ops that were folded into constants lie in no partition, and gain nothing."""
    owners = {op.id: partition.id for partition in executable.partitions for op in partition.ops}
    ops = (
        replace(
            op, attrs={**op.attrs, "partition_id": str(owners[op.id]), "backend": "xla_backend"}
        )
        if op.id in owners
        else op
        for op in executable.graph.ops
    )
    return replace(executable.graph, ops=tuple(ops))


def _pattern_lines(executable: Executable) -> list[str]:
    start = f"{PREFIX}graph,info,pattern"
    matched = [
        f"{start},hit,{step.impl},ops:{';'.join(str(op.id) for op in step.ops)}"
        for partition in executable.partitions
        for step in partition.steps
    ]
    declined = executable.plan.declined.items()
    return matched + [f"{start},miss,ops:{op_id},{printable(why)}" for op_id, why in declined]
