"""Which inputs `--mb` resizes: those whose first axis reaches the graph's end as a batch."""

from jaxgraph.frontend.inference import infer_known
from jaxgraph.graph import Graph, GraphError
from jaxgraph.ops import traits_of


def batched_inputs(graph: Graph) -> set[int]:
    if not all(tensor.known for tensor in graph.tensors.values()):
        graph = infer_known(graph, fit_scales=True)  # the rules need ranks
    batched = {t.id for t in graph.tensors.values() if not graph.consumers[t.id]}
    for op in reversed(graph.ops):
        if op.outputs[0].id in batched:
            has_batch = traits_of(op).batched
            admitted = (t for n, t in enumerate(op.inputs) if t.rank and has_batch(op, n))
            # As in benchdnn, a tensor's last reader decides.
            batched |= {t.id for t in admitted if graph.consumers[t.id][-1] is op}
    inputs = {t.id for t in graph.inputs if t.id in batched and t.known}
    if not inputs:
        raise GraphError("--mb: no input has a batch axis that can change", hint="use --in-shapes")
    return inputs
