"""Match attention by its structure: MatMul, anything elementwise, SoftMax, the same, MatMul."""

import math
from collections.abc import Iterator

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined, Unrelated
from jaxgraph.kernels.cpu.attention.forward import Attention, attention_tiles, write_attention
from jaxgraph.kernels.cpu.expr.nodes import Expr, literal, placeholder
from jaxgraph.kernels.cpu.gemm.product import Product, float_microkernel, with_bias
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of

_FINE_TYPES = {DType.f32, DType.bf16, DType.f16}
_SCALING_AND_MASKING = {"add", "sub", "mul", "div", "select_n"}


def attention(scope: CpuScope, first: Op) -> Iterator[Candidate]:
    region = Region(scope, first)
    scoring = Product.of(first, *map(region.read, first.inputs[:2]))
    keys = scoring.shape[-1]

    def reader(kind: str, tensor: Tensor, value: Expr) -> tuple[Op, Expr]:
        op = scope.only_reader(tensor)
        if not op or op.kind != kind or op.inputs[0] != tensor or tensor in op.inputs[1:]:
            raise Unrelated(f"no {kind} is the only reader of its result")
        if tensor.shape[-1:] != (keys,) or not value.follows_placeholders:
            raise Declined("the scores are transposed on their way")
        return op, value

    seed = {first.outputs[0]: with_bias(region, first, placeholder(scoring.shape))}
    softmax, scores = region.follow(seed, lambda tensor, value: reader("SoftMax", tensor, value))
    if softmax.attrs["axis"] not in (-1, softmax.inputs[0].rank - 1):
        raise Declined("the SoftMax is not over the keys")
    region.add(softmax)
    before = {op.id for op in region.ops}
    probabilities, *statistics = softmax.outputs
    seed = {probabilities: placeholder(probabilities.shape)}
    second, weights = region.follow(seed, lambda tensor, value: reader("MatMul", tensor, value))
    between = [op for op in region.ops if op.id not in before]
    types = {op.outputs[0].dtype for op in (softmax, *between)}
    # Reshapes and casts to these types change no value by more than the product's own rounding.
    only_moved = all(traits_of(op).moves and not traits_of(op).permutes for op in between)
    plain = only_moved and types <= _FINE_TYPES
    region.add(second)
    mixing = Product.of(second, weights, region.read(second.inputs[1]))
    if second.attrs["transpose_a"] or math.prod(mixing.left.shape) != probabilities.size:
        raise Declined("the second MatMul transposes or repeats the probabilities")
    if probabilities.size * scoring.left.shape[-1] < scope.costs.least_products:
        raise Declined("it is too small to repay a kernel")

    rows = math.gcd(scoring.shape[1], mixing.shape[1])
    scoring, mixing = scoring.with_rows(rows), mixing.with_rows(rows)
    seed = {second.outputs[0]: with_bias(region, second, placeholder(mixing.shape))}
    output, result = region.result(seed, mixing.shape)
    problem = Attention(
        queries=scoring.left,
        keys=scoring.right,
        values=mixing.right,
        scores=_by_reciprocals(scores.reshape(*scoring.shape)),
        weights=None if plain else mixing.left,
        result=result,
        statistics=next(
            (scope.store(placeholder((*scoring.shape[:2], 1)), t) for t in statistics), None
        ),
        empty_rows_are_zero=softmax.attrs["mode"] == "inf_as_zero",
        microkernels=(float_microkernel(scope, first), float_microkernel(scope, second)),
    )
    name = "attention" + problem.microkernels[0].suffix
    cycles, *tiles = attention_tiles(scope.target, problem)

    def emit() -> list[Step]:
        k = scope.kernel(output, *statistics)
        write_attention(k, problem, cycles, *tiles)
        return [k.finish(region.ops, name)]

    yield region.candidate(name, emit, cycles / 2)


def _by_reciprocals(scores: Expr) -> Expr:
    """Division is slow, and a SoftMax hides the last place of a scaled and masked score."""
    linear, waiting = set(), [scores]
    while waiting:
        if (x := waiting.pop()) not in linear and x.op in _SCALING_AND_MASKING:
            linear.add(x)
            waiting += x.args[:1] if x.op == "div" else x.args
    read_otherwise = {y for x in scores.nodes() if x not in linear for y in x.nodes()}
    for x in reversed([x for x in scores.nodes() if x in linear and x not in read_otherwise]):
        if x.op == "div" and all(view.elements == 1 for view in x.args[1].views()):
            scores = scores.replaced({x: _times_reciprocal(*x.args)})
    return scores


def _times_reciprocal(x: Expr, divisor: Expr) -> Expr:
    one, quarter = (literal(number, "float", x.shape) for number in (1, 0.25))
    # Both are scaled down first if the reciprocal would be flushed to zero.
    is_huge = divisor.apply("abs").apply("gt", 2.0**126, kind="bool")
    shrink = is_huge.apply("select_n", one, quarter, kind="float")
    return x.apply("mul", shrink).apply("mul", one.apply("div", divisor.apply("mul", shrink)))
