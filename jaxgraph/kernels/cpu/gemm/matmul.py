"""MatMul: alone, in int8, on compressed weights, or two that share an input and meet again."""

import math
from collections.abc import Sequence

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.cpu.elementwise.second_pass import adding_shares
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.nodes import Expr, placeholder
from jaxgraph.kernels.cpu.gemm.compressed import Compressed, group_size
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.int8 import int8_correction, int8_operands, int8_sum
from jaxgraph.kernels.cpu.gemm.lhs import Matrix
from jaxgraph.kernels.cpu.gemm.nest import multiply, rows_per_block
from jaxgraph.kernels.cpu.gemm.paired import paired_operands
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.product import MIN_PRODUCTS, Product, float_dot, with_bias
from jaxgraph.kernels.cpu.gemm.rhs import Packed, Runs, Weights, changing
from jaxgraph.kernels.cpu.gemm.tile import Dot, TileShape, choose_tile
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import Scope
from jaxgraph.kernels.declined import Declined
from jaxgraph.kernels.step import Step

_FEW_ROWS = 8  # up to here, reading the weights costs more than unpacking them for each tile
_TASK_SUMS, _DEEP = 512, 8192  # a tile of sums, and a depth that repays a second kernel
_MANY_ROWS = 400  # past this, several blocks of rows would each pack the same weights


def gated(scope: Scope, op: Op) -> list[Step]:
    """The gate and up projections of an MLP, with their activation, in one pass over the input."""
    for twin in scope.graph.consumers[op.inputs[0].id]:
        if twin is not op and twin.id not in scope.taken and _are_alike(op, twin):
            return _products(scope, [op, twin])
    raise Declined("no second MatMul shares its input")


def _are_alike(op: Op, twin: Op) -> bool:
    same_op = (op.kind, op.attrs, op.inputs[0]) == (twin.kind, twin.attrs, twin.inputs[0])
    return same_op and op.inputs[1].type == twin.inputs[1].type


def matmul(scope: Scope, op: Op) -> list[Step]:
    return _products(scope, [op])


def _products(scope: Scope, ops: Sequence[Op]) -> list[Step]:
    op, region, target = ops[0], Region(scope, *ops), scope.target
    a = region.read(op.inputs[0])
    products = [Product.of(op, a, region.read(each.inputs[1], weights=True)) for each in ops]
    left, shape = products[0].left, products[0].shape
    depth = left.shape[-1]
    if math.prod(shape) * depth < MIN_PRODUCTS:
        raise Declined("it is too small to repay a kernel")
    rights = [p.right for p in products]
    dot, correction = float_dot(scope, op), None
    sums = [placeholder(n, shape) for n in range(len(ops))]

    codes = int8_operands(target, left, products[0].right, depth)
    repays_packing = shape[1] > _FEW_ROWS // 2 or scope.is_constant(rights[0])
    if codes and repays_packing and all(operand.uniform_along(-1) for operand in codes):
        if len(ops) > 1:
            raise Declined("int8 products run one at a time")
        (a_scale, a_zero), (b_scale, b_zero) = (
            [part.slice(-1, 0, 1) for part in (operand.scale, operand.zero)] for operand in codes
        )
        scale = a_scale.broadcast(shape).apply("mul", b_scale.swapped.broadcast(shape))
        correction = int8_correction(
            a_zero.broadcast(shape), b_zero.swapped.broadcast(shape), depth
        )
        dot, sums = Dot.INT8, [int8_sum(scale)]
        left, rights = codes[0].codes, [codes[1].codes]

    seeds = {each.outputs[0]: with_bias(region, each, x) for each, x in zip(ops, sums, strict=True)}
    result = region.result(seeds, shape)[1]
    if dot is not Dot.INT8 and len(ops) == 1:
        return region.claim(*_rearranged(region, dot, products[0], result))
    return region.claim(*_multiplied(region, dot, left, rights, Epilogue(result, correction)))


def _rearranged(region: Region, dot: Dot, product: Product, result: Expr) -> list[Step]:
    """A float product, in a form that fills the lanes and the threads."""
    scope, target, (batch, rows, columns) = region.scope, region.scope.target, product.shape
    depth = product.left.shape[-1]
    has_long_runs = depth >= 2 * target.lanes or product.left.stride(-2) == 1
    if 4 * columns <= target.lanes <= rows and has_long_runs:
        product, result = Product(product.right, product.left), result.swapped
    # With too few sums to share among the threads, each takes a share of the depth instead.
    is_deep = batch * rows * columns < target.threads * _TASK_SUMS and depth >= _DEEP
    count = max(n for n in range(1, 4 * target.threads + 1) if depth % n == 0) if is_deep else 1
    if count == 1:
        return _multiplied(region, dot, product.left, [product.right], Epilogue(result))
    shares, product = scope.fresh(DType.f32, count, *product.shape), product.in_shares(count)
    partial = Epilogue(scope.store(placeholder(0, product.shape), shares))
    steps = _multiplied(region, dot, product.left, [product.right], partial)
    return [*steps, adding_shares(scope, shares, result).finish(region.ops, "eltwise")]


def _multiplied(
    region: Region, dot: Dot, left: Expr, operands: Sequence[Expr], epilogue: Epilogue
) -> list[Step]:
    scope, target, (batch, rows, columns) = region.scope, region.scope.target, epilogue.result.shape
    op = next(op for op in region.ops if op.kind == "MatMul")
    rights = [x.reshape(batch, 1, columns, -1) for x in operands]
    constant = all(map(scope.is_constant, rights))
    affine = [x for x in map(Affine.of, rights) if x]
    family = "gated_matmul" if len(rights) > 1 else "matmul"

    weights: Weights
    rows_in = None
    is_compressed = constant and len(affine) == len(rights) and group_size(affine)
    if is_compressed and dot is not Dot.INT8 and rows <= _FEW_ROWS:
        dot = dot if affine[0].dtype.bits == 4 else Dot.F32
        tile = TileShape(min(rows, target.lanes // 4), 4 if target.lanes == 16 else 2)
        weights = Compressed(scope, op, Panels(rights, dot, tile, target.lanes), affine)
        family += f"_int{affine[0].dtype.bits}_weights"
    else:
        panels = Panels(rights, dot, choose_tile(target, rows, columns, len(rights)), target.lanes)
        if paired := paired_operands(scope, op, left, panels):
            (rows_in, weights), family = paired, family + "_paired"
        elif constant or dot is Dot.INT8 or rows > _MANY_ROWS:
            weights = Packed(scope, op, panels, Runs(panels.steps))
        else:
            weights = changing(target, panels, rows)
        family += dot.suffix

    panels = weights.panels
    rows_in = rows_in or Matrix(
        left, panels, rows_per_block(target, panels, rows, 4 * panels.steps)
    )
    k = scope.kernel(epilogue.result.destination)
    multiply(k, rows_in, weights, epilogue)
    return [*weights.steps, k.finish(region.ops, family)]
