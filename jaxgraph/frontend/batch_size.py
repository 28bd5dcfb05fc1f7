"""Which inputs `--mb` resizes: those whose first axis reaches the graph's end as a batch."""

from jaxgraph.frontend.inference import infer_known
from jaxgraph.graph import Graph, GraphError, Op, Tensor
from jaxgraph.ops import inputs_with_role, traits_of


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
    inputs = {t.id for t in graph.inputs if t.id in batched and t.known} | token_inputs(graph)
    inputs -= graph.carried_constants.keys()
    if not inputs:
        raise GraphError("--mb: no input has a batch axis that can change", hint="use --in-shapes")
    return inputs


def token_inputs(graph: Graph) -> set[int]:
    """Sequences of ids that look up rows of a table, and the masks that go with them.

    At a batch of 1, the rules above take these for operands that all samples share.
    """
    variables = [t for t in graph.inputs if t.role != "constant" and t.known and t.rank > 1]
    sizes = {(t.shape[0], t.shape[-1]) for t in variables if _looks_up_rows(graph, t)}
    batch = max(sizes, default=(0, 0))[0]
    alike = (t for t in variables if t.shape[0] == batch and (batch, t.shape[-1]) in sizes)
    return {t.id for t in alike if not any(_is_a_table(op, t) for op in graph.consumers[t.id])}


def _looks_up_rows(graph: Graph, tensor: Tensor) -> bool:
    waiting, seen = [tensor] if tensor.dtype.is_integer else [], set[int]()
    while waiting:
        ids = waiting.pop()
        for op in graph.consumers[ids.id]:
            traits, result = traits_of(op), op.outputs[0]
            if result.dtype.is_float and ids in inputs_with_role(op, "index"):
                if op.inputs[0].rank == 2 and traits.batched(op, op.inputs.index(ids)):
                    return True
            elif result.dtype.is_integer and result.size == ids.size and result.id not in seen:
                seen.add(result.id)
                waiting.append(result)
    return False


def _is_a_table(op: Op, tensor: Tensor) -> bool:
    indices = inputs_with_role(op, "index")
    is_indexed = bool(indices) and tensor not in indices and op.inputs[0] == tensor
    return is_indexed or traits_of(op).product
