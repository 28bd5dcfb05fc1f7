"""Match attention and its gradient by their structure: MatMuls, a SoftMax, anything elementwise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxgraph.graph import DType, Op, Tensor
from jaxgraph.kernels.candidate import Candidate, Declined, Unrelated
from jaxgraph.kernels.cpu.attention.backward import plan_gradient, write_gradient
from jaxgraph.kernels.cpu.attention.decoding import decoding_steps, is_decoding
from jaxgraph.kernels.cpu.attention.forward import write_attention
from jaxgraph.kernels.cpu.attention.frame import Frame, Reader, one_per_batch, shared_rows
from jaxgraph.kernels.cpu.attention.operands import AttentionRegion
from jaxgraph.kernels.cpu.attention.problem import (
    GRADIENT,
    PROBABILITY,
    PRODUCT,
    Attention,
    AttentionGradient,
    Mixing,
    Scoring,
)
from jaxgraph.kernels.cpu.attention.tiles import attention_tiles
from jaxgraph.kernels.cpu.elementwise.chain import Chain
from jaxgraph.kernels.cpu.elementwise.second_pass import sum_of_splits
from jaxgraph.kernels.cpu.expr.from_jaxpr import without_rounding
from jaxgraph.kernels.cpu.expr.nodes import Expr, literal, placeholder
from jaxgraph.kernels.cpu.gemm.product import Product, float_microkernel, with_bias
from jaxgraph.kernels.cpu.region import Region, indexed_as_placeholders
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.step import Step
from jaxgraph.passes.scores import ScoreOps, score_ops

_SCALING_AND_MASKING = {"add", "sub", "mul", "div", "select_n"}


def attention(scope: CpuScope, first: Op) -> Iterator[Candidate]:
    found = score_ops(scope.graph, first, scope.positions)
    if not found or not all(map(scope.is_free, found.ops)):
        raise Unrelated("its result does not pass through a SoftMax to another MatMul")
    stored = _stored(scope, found)
    region = AttentionRegion(scope, *found.ops)
    frame = Frame(region, found)
    readers = [frame.reader(op) for op in found.readers]
    if math.prod(frame.shape) * frame.scoring.product.left.shape[-1] < scope.costs.least_products:
        raise Declined("it is too small to repay a kernel")
    if found.gradient_product:
        yield _backward(region, found, frame, readers, stored)
    elif len(readers) > 1:
        raise Declined("several MatMuls read the probabilities")
    elif readers[0].over_keys:
        yield _forward(region, found, frame, readers[0])
    elif frame.shape[0] > 1:  # the gradient of the values alone
        yield _backward(region, found, frame, readers, stored)
    else:
        raise Declined("the SoftMax is not over the keys")


def _stored(scope: CpuScope, found: ScoreOps) -> list[Tensor]:
    """The gradients of the scores that other ops need. They may need nothing else of that size."""
    inside, stored = {op.id for op in found.ops}, []
    for op in (*found.sources, *found.inner):
        for tensor in op.outputs[:1] if op.kind == "SoftMax" else op.outputs:
            readers = scope.graph.consumers[tensor.id]
            if scope.must_write(tensor.id) or any(each.id not in inside for each in readers):
                if op not in found.gradients or len(op.outputs) > 1:
                    raise Unrelated(f"the result of its {op.kind} is needed elsewhere too")
                stored.append(tensor)
    return stored


def _forward(region: AttentionRegion, found: ScoreOps, frame: Frame, reader: Reader) -> Candidate:
    scope, softmax, scoring = region.scope, found.first("SoftMax"), frame.scoring.product
    assert softmax
    keys = _by_batch(scoring)
    rows = shared_rows(keys.shape[0], [keys, reader.other])
    shape = keys.shape[0] // rows, rows, frame.shape[-1]
    plain = _unrounded(reader.weights)
    drops_nan = _is_zero_for_nan(plain)
    if {x.name for x in reader.weights.placeholders()} != {PROBABILITY}:
        raise Declined("the probabilities meet the scores again")
    (result,) = _results(region, found, [reader])
    statistics = softmax.outputs[1:]
    stores = (frame.statistics(softmax, scope.store(placeholder(t.shape), t)) for t in statistics)
    problem = Attention(
        queries=scoring.left.reshape(*shape[:2], -1),
        keys=one_per_batch(keys, rows),
        values=one_per_batch(reader.other, rows),
        scores=_by_reciprocals(frame.scores(softmax)).reshape(*shape),
        weights=None if plain.op == "placeholder" or drops_nan else reader.weights.reshape(*shape),
        result=_in_order(reader.lines.by_row(result).reshape(*shape[:2], -1)),
        statistics=next((_in_order(x.reshape(*shape[:2], 1)) for x in stores), None),
        empty_rows_are_zero=softmax.attrs["mode"] == "inf_as_zero",
        microkernels=(
            float_microkernel(scope, found.product),
            float_microkernel(scope, reader.oriented.op),
        ),
        drops_nan=drops_nan,
    )
    name = "attention" + problem.microkernels[0].suffix
    cycles, *tiles = attention_tiles(scope.target, problem)

    def emit() -> list[Step]:
        if is_decoding(scope.target, problem):
            return decoding_steps(scope, problem, region.ops)
        k = scope.kernel(result.destination, *statistics)
        write_attention(k, problem, cycles, *tiles)
        return [k.finish(region.ops, name)]

    return region.candidate(name, emit, cycles / 2)


def _unrounded(weights: Expr) -> Expr:
    """These types change no value by more than the product's own rounding."""
    while (unrounded := without_rounding(weights, DType.bf16, DType.f16)) is not weights:
        weights = unrounded
    return weights


def _is_zero_for_nan(weights: Expr) -> bool:
    """Whether it is `where(isnan(p), 0, p)`, which PyTorch's exporter puts after each SoftMax."""
    if weights.op != "select_n":
        return False
    condition, kept, stand_in = weights.args[0], *map(_unrounded, weights.args[1:])
    is_nan = condition.op == "ne" and all(_unrounded(x) is kept for x in condition.args)
    return is_nan and kept.op == "placeholder" and stand_in.op == "literal" and not stand_in.number


def _backward(
    region: AttentionRegion,
    found: ScoreOps,
    frame: Frame,
    readers: Sequence[Reader],
    stored: Sequence[Tensor],
) -> Candidate:
    scope = region.scope
    softmax, gradient = found.first("SoftMax"), found.first("SoftMaxBackward")
    if found.are_few:
        raise Declined("its scores are few enough to store")
    if softmax and len(softmax.outputs) > 1:
        raise Declined("the SoftMax gives statistics beside a gradient")
    # Each product as its operands by line: [lines, depth] and [lines, keys, depth].
    scoring = frame.scoring.product
    products = [(scoring.left.reshape(-1, scoring.left.shape[-1]), _by_batch(scoring))]
    if frame.incoming:
        product, lines = frame.incoming
        products.append((lines.by_row(product.left), lines.by_batch(product.right)))
    results = [
        reader.lines.by_row(result) if reader.over_keys else reader.lines.by_batch(result)
        for reader, result in zip(readers, _results(region, found, readers, stored), strict=True)
    ]
    pairs = list(zip(readers, results, strict=True))
    by_batch = [reader.other if reader.over_keys else result for reader, result in pairs]
    rows = shared_rows(math.prod(frame.shape[:2]), [*(right for _, right in products), *by_batch])
    if any(reader.lines.rows != rows for reader in readers if not reader.over_keys):
        raise Declined("a gradient sums over queries that have different keys")

    def in_rows(x: Expr) -> Expr:
        return x.reshape(-1, rows, x.shape[-1])

    def mixing(reader: Reader, result: Expr) -> Mixing:
        if reader.over_keys:
            other, result = one_per_batch(reader.other, rows), in_rows(result)
        else:
            other, result = in_rows(reader.other).swapped, one_per_batch(result, rows)
        microkernel = float_microkernel(scope, reader.oriented.op)
        return Mixing(in_rows(reader.weights), other, _in_order(result), microkernel)

    sources = (
        Scoring(in_rows(left), one_per_batch(right, rows), float_microkernel(scope, op))
        for op, (left, right) in zip(found.sources, products, strict=True)
    )
    problem = AttentionGradient(
        sources=dict(zip((PRODUCT, GRADIENT), sources, strict=False)),
        scores=in_rows(_by_reciprocals(frame.scores(softmax))) if softmax else None,
        row_terms=in_rows(frame.row_terms(gradient)) if gradient else None,
        over_keys=[mixing(reader, result) for reader, result in pairs if reader.over_keys],
        over_rows=[mixing(reader, result) for reader, result in pairs if not reader.over_keys],
        stored=[in_rows(frame.arranged(scope.store(frame.value(t), t))) for t in stored],
        empty_rows_are_zero=bool(softmax and softmax.attrs["mode"] == "inf_as_zero"),
    )
    name = "attention_backward" + problem.sources[PRODUCT].microkernel.suffix
    plan = plan_gradient(scope.target, problem)
    problem, second_passes = _in_splits(scope, problem, plan.splits)

    def emit() -> list[Step]:
        stores = [*(each.result for each in problem.mixings), *problem.stored]
        k = scope.kernel(*(store.destination for store in stores))
        write_gradient(k, problem, plan)
        return [k.finish(region.ops, name), *(x.step(scope, region.ops) for x in second_passes)]

    return region.candidate(name, emit, plan.cycles / (len(products) + len(readers)))


def _in_splits(
    scope: CpuScope, problem: AttentionGradient, splits: int
) -> tuple[AttentionGradient, list[Chain]]:
    """Tasks that share a batch store their sums over the rows apart, for second kernels to add."""
    if splits == 1:
        return problem, []
    mixings, second_passes = [], []
    for mixing in problem.over_rows:
        batches, keys, columns = mixing.result.shape
        parts = scope.temporary(DType.f32, splits, batches, keys, columns)
        store = scope.store(placeholder((splits * batches, keys, columns)), parts)
        mixings.append(replace(mixing, result=store))
        second_passes.append(sum_of_splits(scope, parts, mixing.result))
    return replace(problem, over_rows=mixings), second_passes


def _by_batch(scoring: Product) -> Expr:
    return scoring.with_rows(1).right


def _in_order(store: Expr) -> Expr:
    """After its elements were rearranged, each takes the sum at its own index again."""
    return store.filled(placeholder(store.shape))


def _results(
    region: AttentionRegion,
    found: ScoreOps,
    readers: Sequence[Reader],
    stored: Sequence[Tensor] = (),
) -> list[Expr]:
    """Each product's store, in that product's shape, with the elementwise ops that follow it.

    The kernel runs in the place of its last op, so they must all come before any op that needs one
    of its results.
    """
    scope, graph = region.scope, region.scope.graph
    limit, last = len(graph.ops), max(scope.positions[op.id] for op in found.readers)
    is_alone = len(readers) + len(stored) == 1
    while True:
        parts = [_followed(scope, reader, limit, None if is_alone else found) for reader in readers]
        written = [*stored, *(store.destination for _, store in parts)]
        inside = {op.id for part, _ in parts for op in part.ops} | {op.id for op in found.ops}
        needs = (op for t in written for op in graph.consumers[t.id] if op.id not in inside)
        first_need = min((scope.positions[op.id] for op in needs), default=len(graph.ops))
        if first_need < last:
            raise Declined("one of its results is needed before its last MatMul")
        if all(scope.positions[part.ops[-1].id] < first_need for part, _ in parts):
            break
        limit = first_need
    for part, _ in parts:
        region.absorb(part)
    return [store for _, store in parts]


def _followed(
    scope: CpuScope, reader: Reader, limit: int, siblings: ScoreOps | None
) -> tuple[Region, Expr]:
    """One product's epilogue, which ends before `limit`, and needs nothing of its `siblings`."""
    op, shape = reader.oriented.op, reader.oriented.product.shape
    part = Region(scope, op)
    start = scope.positions[siblings.product.id] if siblings else len(scope.graph.ops)

    def may_read(tensor: Tensor) -> bool:
        writer = scope.graph.producers.get(tensor.id)
        return not writer or tensor.id in scope.constants or scope.positions[writer.id] < start

    def finish(tensor: Tensor, value: Expr) -> Expr:
        sources = (x.source for x in value.nodes() if x.op == "load")
        is_ready = all(may_read(source) for source in sources if isinstance(source, Tensor))
        if scope.positions[part.ops[-1].id] >= limit or not is_ready:
            raise Declined("an operand of its last ops comes too late")
        return indexed_as_placeholders(scope.store(value, tensor), shape)

    sums = with_bias(part, op, reader.oriented.as_result(placeholder(shape)))
    return part, part.follow({op.outputs[0]: sums}, finish)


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
