"""Write a Split as slices, so that each reader can take in its own part."""

import itertools
from dataclasses import replace

from jaxgraph.graph import Graph, Op
from jaxgraph.graph.editing import fresh_ids, passed_on, spliced
from jaxgraph.passes.context import Context


def split_into_slices(graph: Graph, context: Context) -> Graph:
    splits = [op for op in graph.ops if op.kind == "Split"]
    if not splits:
        return graph
    op_ids, _ = fresh_ids(graph)

    def slices(split: Op) -> list[Op]:
        edges = itertools.pairwise(itertools.accumulate(split.attrs["sizes"], initial=0))
        axes, origins = (split.attrs["axis"],), passed_on([split], "split_into_slices")
        return [
            replace(
                split,
                id=next(op_ids),
                kind="Slice",
                outputs=(part,),
                attrs={"axes": axes, "starts": (start,), "ends": (end,), "steps": ()},
                origins=origins,
            )
            for part, (start, end) in zip(split.outputs, edges, strict=False)
        ]

    return spliced(graph, {split.id: slices(split) for split in splits})
