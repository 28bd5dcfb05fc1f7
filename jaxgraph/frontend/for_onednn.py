"""A graph in the forms that oneDNN itself reads, as far as its kinds allow."""

from dataclasses import replace

from jaxgraph import reference
from jaxgraph.frontend.overrides import with_tensors
from jaxgraph.graph import DType, Graph, Op
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.ops import traits_of

# Those that are computed: its other two, End and Wildcard, only shape the ports.
ONEDNN_KINDS = frozenset(
    """
    Abs AbsBackward Add AvgPool AvgPoolBackward BatchNormForwardTraining BatchNormInference
    BatchNormTrainingBackward BiasAdd BiasAddBackward Clamp ClampBackward Concat ConvTranspose
    ConvTransposeBackwardData ConvTransposeBackwardWeights Convolution ConvolutionBackwardData
    ConvolutionBackwardWeights Dequantize Divide Dropout DynamicDequantize DynamicQuantize Elu
    EluBackward Exp GELU GELUBackward GenIndex GreaterEqual GroupNorm HardSigmoid
    HardSigmoidBackward HardSwish HardSwishBackward Interpolate InterpolateBackward LayerNorm
    LayerNormBackward LeakyReLU Log LogSoftmax LogSoftmaxBackward MatMul MaxPool MaxPoolBackward
    Maximum Minimum Mish MishBackward Multiply PReLU PReLUBackward Pow Quantize RMSNorm ReLU
    ReLUBackward Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Reorder Round Select Sigmoid SigmoidBackward SoftMax SoftMaxBackward SoftPlus SoftPlusBackward
    Sqrt SqrtBackward Square SquaredDifference StaticReshape StaticTranspose Subtract Tanh
    TanhBackward TypeCast
    """.split()  # noqa: SIM905
)


def other_kinds(graph: Graph) -> list[str]:
    """Those that oneDNN lacks, unless they only work on constants."""
    fixed = {op.id for op in _on_constants(graph)}
    return sorted({op.kind for op in graph.ops if op.id not in fixed} - ONEDNN_KINDS)


def for_onednn(graph: Graph) -> Graph:
    """Numbers and rearranged weights become constant inputs, whose values the graph carries.

    A graph that has other kinds anyway stays as it is, since passes read its numbers.
    """
    if other_kinds(graph):
        return graph
    graph = replace(graph, ops=tuple(map(_with_its_attributes, graph.ops)))
    results = [t for op in _on_constants(graph) if _is_better_folded(op) for t in op.outputs]
    folded = upstream(graph, results)
    made = {t.id: t for op in folded.ops for t in op.outputs}
    ops = tuple(op for op in graph.ops if op.outputs[0].id not in made)
    if not made or any(t.id in made for t in graph.outputs):
        return graph
    read = {t.id: t for op in ops for t in op.inputs}
    new = tuple(replace(t, role="constant") for i, t in made.items() if i in read)
    values = reference.run(replace(folded, outputs=new), graph.carried_constants)
    kept = (t for t in graph.inputs if t.id in read or t.role != "constant")
    graph = replace(graph, ops=ops, inputs=(*kept, *new), values={**graph.values, **values})
    return with_tensors(graph, new)


def _with_its_attributes(op: Op) -> Op:
    """oneDNN's MaxPool cannot be told to keep -inf, and gives the lowest finite value for it."""
    return replace(op, attrs={k: x for k, x in op.attrs.items() if k != "keep_minus_inf"})


def _is_better_folded(op: Op) -> bool:
    """oneDNN does not dequantize s32, which is the type of a quantized model's biases."""
    is_s32 = any(t.dtype is DType.s32 for t in op.inputs)
    return op.kind not in ONEDNN_KINDS or traits_of(op).moves or is_s32


def _on_constants(graph: Graph) -> list[Op]:
    constants, ops = set(graph.carried_constants), []
    for op in graph.ops:
        if all(t.id in constants for t in op.inputs):
            constants.update(t.id for t in op.outputs)
            ops.append(op)
    return ops
