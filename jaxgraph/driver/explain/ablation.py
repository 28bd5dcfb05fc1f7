"""What each fusion is worth: the program with one fused edge cut, against the program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from jaxgraph.driver.explain.fusion import Fusion
from jaxgraph.driver.timing import Budget, Ratio, TimedCall, measure, ratio
from jaxgraph.driver.timing.contender import Contender
from jaxgraph.graph import Graph, GraphError, Tensor
from jaxgraph.passes.sharing import is_shared
from jaxgraph.reference import Array


@dataclass(frozen=True)
class Ablation:
    tensor: Tensor
    fused_ms: float
    cut_ms: float
    gain: Ratio  # the time with the cut over the time without
    kernels: int  # with the cut


def choose_edges(fusion: Fusion, given: Graph, wanted: bool | Collection[int]) -> list[Tensor]:
    """A cut names a tensor of the `given` graph, so one that a rewrite made is left out.

    So is a shared one: a cut there would undo the sharing, as well as the fusion.
    """
    edges = {
        t.id: t
        for t in fusion.fused_edges()
        if given.consumers.get(t.id) and not is_shared(fusion.graph.producers[t.id])
        if fusion.graph.producers[t.id].inputs  # a number is no edge to speak of
    }
    if isinstance(wanted, bool):
        return list(edges.values()) if wanted else []
    if stray := [i for i in wanted if i not in edges]:
        raise GraphError(
            f"cannot ablate tensor {stray[0]}: it is no fused edge",
            hint=f"the fused edges are: {', '.join(map(str, edges)) or 'none'}",
            source=fusion.graph.source,
        )
    return [tensor for i, tensor in edges.items() if i in wanted]


def ablate_edges(
    fused: Contender,
    arrays: Mapping[int, Array],
    edges: Iterable[Tensor],
    budget: Budget,
    runner: Callable[[Contender], TimedCall],
) -> Iterator[Ablation]:
    """Each cut program takes turns with the fused one, and is freed before the next is built."""
    graph, options, run_fused = fused.program.graph, fused.program.options, runner(fused)
    for tensor in edges:
        cut = Contender.of(graph, arrays, replace(options, cuts=(*options.cuts, tensor.id)))
        timings = measure({"fused": run_fused, "cut": runner(cut)}, budget)
        yield Ablation(
            tensor=tensor,
            fused_ms=timings["fused"].median_ms,
            cut_ms=timings["cut"].median_ms,
            gain=ratio(timings["cut"].rounds_ms, timings["fused"].rounds_ms),
            kernels=cut.kernel_count,
        )
        del cut
