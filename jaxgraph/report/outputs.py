"""What `jaxgraph run` prints, and the files that it writes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxgraph import reference
from jaxgraph.compiler.arguments import listing
from jaxgraph.driver.run import tensor_files
from jaxgraph.driver.run.inputs import split_key
from jaxgraph.driver.run.session import RunOutcome
from jaxgraph.graph import DType, Graph, GraphError, Op, Tensor
from jaxgraph.graph.errors import blame
from jaxgraph.graph.files import write_atomically
from jaxgraph.ops import traits_of
from jaxgraph.reference import Array
from jaxgraph.report.text import figure


@dataclass(frozen=True)
class OutputFile:
    """A file to write, and the tensors that go into it."""

    path: Path
    tensors: Sequence[Tensor]

    def write(self, outputs: Mapping[Tensor, Array]) -> None:
        by_id = {tensor.id: array for tensor, array in outputs.items()}
        distinct = len({t.name for t in self.tensors}) == len(self.tensors)
        arrays = {(distinct and t.name) or str(t.id): by_id[t.id] for t in self.tensors}
        write_atomically(self.path, tensor_files.encode(arrays, self.path.suffix.lower()))


def targets(graph: Graph, texts: Sequence[str]) -> list[OutputFile]:
    """`KEY=FILE` takes any op's result, an archive all outputs, and other files one each."""
    found, in_turn = [], iter(graph.outputs)
    for key, name in map(split_key, texts):
        path = Path(name)
        with blame(source=name):
            if path.suffix.lower() not in tensor_files.SUFFIXES:
                hint = f"end its name with one of {', '.join(tensor_files.SUFFIXES)}"
                raise GraphError("its format is unknown", hint=hint)
            if not key and path.suffix.lower() in tensor_files.ARCHIVES:
                found.append(OutputFile(path, graph.outputs))
                continue
            tensor = graph.find(key, graph.outputs) if key else next(in_turn, None)
            if tensor is None or tensor.id not in graph.producers:
                cause = f"{key!r} is not the result of an op" if key else "no output is left for it"
                raise GraphError(cause, hint=f"the outputs are {listing(graph.outputs)}")
            found.append(OutputFile(path, [tensor]))
    return found


def describe(outcome: RunOutcome, values: int) -> Iterator[str]:
    """The lines for one run. `values` is how many of each tensor's elements to show; 0 is all."""
    graph, threshold = outcome.request.graph, outcome.request.threshold_ms
    yield from (f"note: {note}" for note in outcome.notes)
    for tensor, array in outcome.intermediates.items():
        op = graph.producers[tensor.id]
        yield from _summary(f"op {op.id} ({op.kind}) gives", tensor, array, op, values)
    for tensor, array in outcome.outputs.items():
        yield from _summary("output", tensor, array, graph.producers[tensor.id], values)
    yield f"ready in {figure(outcome.ready_ms)} ms, ran in {figure(outcome.run_ms)} ms"
    if threshold:
        side = "FAILED: over" if outcome.too_slow else "within"
        margin = figure(abs(threshold - outcome.run_ms))
        yield f"{side} the threshold of {threshold:g} ms by {margin} ms"


def _summary(what: str, tensor: Tensor, array: Array, op: Op, values: int) -> Iterator[str]:
    facts, traits = [], traits_of(op)
    dequantizes = traits.converts == "quantize" and traits.has_static_scales
    if dequantizes:
        real = Tensor(tensor.id, DType.f32, tensor.shape)
        inverse = Op(op.id, traits.inverse, (tensor,), (real,), op.attrs)
        (array,) = reference.evaluate(inverse, [array])
        facts.append("dequantized")
    is_real = tensor.dtype.is_float or dequantizes
    shown_as = array.dtype if tensor.dtype.is_foreign else np.float32 if is_real else np.int64
    flat = array.astype(shown_as).ravel()
    if (finite := flat[np.isfinite(flat)]).size:
        if finite.dtype.kind == "c":
            finite = np.abs(finite)
            facts.append("in magnitude")
        mean = finite.mean(dtype=np.float64)
        facts += [f"min {finite.min():.6g}", f"max {finite.max():.6g}", f"mean {mean:.6g}"]
    counts = {"NaN": np.isnan(flat).sum(), "infinite": np.isinf(flat).sum()}
    facts += [f"{count:,} {kind}" for kind, count in counts.items() if count]
    yield f"{what} {tensor.label} {tensor.type}: {', '.join(facts) or 'empty'}"
    shown = flat[: values or None]
    yield "  " + " ".join([*map(str, shown), *(["..."] if shown.size < flat.size else [])])
