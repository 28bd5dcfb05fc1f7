"""MatMul: alone, in int8, on compressed weights, or two that share an input and meet again."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from jaxgraph.graph import DType, Op
from jaxgraph.kernels.candidate import Candidate, Declined, Unrelated
from jaxgraph.kernels.cpu.elementwise.chain import Chain
from jaxgraph.kernels.cpu.elementwise.second_pass import sum_of_splits
from jaxgraph.kernels.cpu.expr.affine import Affine
from jaxgraph.kernels.cpu.expr.nodes import VALUE, Expr, placeholder
from jaxgraph.kernels.cpu.gemm.chains import chained_method
from jaxgraph.kernels.cpu.gemm.compressed import Compressed, compressed_panels, group_size
from jaxgraph.kernels.cpu.gemm.epilogue import Epilogue
from jaxgraph.kernels.cpu.gemm.int8 import IN_FLOATS, int8_correction, int8_operands, int8_sum
from jaxgraph.kernels.cpu.gemm.lhs import matrix_lhs
from jaxgraph.kernels.cpu.gemm.method import FORCED, Method, matrix_method
from jaxgraph.kernels.cpu.gemm.paired import paired_method
from jaxgraph.kernels.cpu.gemm.panels import Panels
from jaxgraph.kernels.cpu.gemm.product import Product, float_microkernel, with_bias
from jaxgraph.kernels.cpu.gemm.rhs import matrix_rhs
from jaxgraph.kernels.cpu.gemm.strassen import strassen_method
from jaxgraph.kernels.cpu.gemm.tile import steady_tile
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.cpu.scope import CpuScope
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel
from jaxgraph.kernels.step import Step

_MAX_TWINS = 4  # that are tried, or many products of one input would take quadratic time
_LEAST_OPEN_STRASSEN_ROWS = 320  # with fewer, it does not repay a second set of kernels
_FEW_TERMS = 32


def gated_matmul(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    """The gate and up projections of an MLP, with their activation, in one pass over the input."""
    readers = scope.graph.consumers[op.inputs[0].id]
    twins = (x for x in readers if x is not op and scope.is_free(x) and _are_alike(op, x))
    refusal: Declined = Unrelated("no second MatMul shares its input")
    for twin in itertools.islice(twins, _MAX_TWINS):
        try:
            return iter(list(_products(scope, [op, twin])))
        except Declined as reason:
            refusal = reason
    raise refusal


def _are_alike(op: Op, twin: Op) -> bool:
    same_op = (op.kind, op.attrs, op.inputs[0]) == (twin.kind, twin.attrs, twin.inputs[0])
    return same_op and op.inputs[1].type == twin.inputs[1].type


def matmul(scope: CpuScope, op: Op) -> Iterator[Candidate]:
    return _products(scope, [op])


@dataclass(frozen=True)
class _ProductForm:
    """The operands as a kernel takes them, and what follows its sums."""

    microkernel: MicroKernel
    products: Sequence[Product]  # with one left operand
    epilogue: Epilogue
    second_pass: Chain | None = None  # adds up the parts of a split depth
    zero_point: Expr | None = None  # of a left operand of integers


def _products(scope: CpuScope, ops: Sequence[Op]) -> Iterator[Candidate]:
    op, region = ops[0], Region(scope, *ops)
    a = region.read(op.inputs[0])
    products = [Product.of(op, a, region.read(each.inputs[1], weights=True)) for each in ops]
    shape = products[0].shape
    if math.prod(shape) * products[0].left.shape[-1] < scope.costs.least_products:
        raise Declined("it is too small to repay a kernel")
    if _is_a_few_terms(products[0]):
        raise Declined("XLA's own loop is faster on matrices of a few elements")
    sums = [placeholder(shape, replace(VALUE, number=n)) for n in range(len(ops))]
    seeds = {each.outputs[0]: with_bias(region, each, x) for each, x in zip(ops, sums, strict=True)}
    _, result = region.result(seeds, shape)

    form, drawback = _ProductForm(float_microkernel(scope, op), products, Epilogue(result)), ""
    if in_integers := _in_integers(scope, products[0], result):
        if len(ops) > 1:
            raise Declined("int8 products run one at a time")
        yield from _candidates(region, in_integers)
        drawback = IN_FLOATS
    if len(ops) == 1:
        form = _filling_lanes(scope, form)
        if split := _split_k(scope, form):
            yield from _candidates(region, split, drawback)
            drawback = drawback or "it has too few sums to share among the threads"
    yield from _candidates(region, form, drawback)


def _is_a_few_terms(product: Product) -> bool:
    """Whether each tile would be nearly empty, where XLA can run along the batch or the rows."""
    (batch, rows, columns), depth = product.shape, product.left.shape[-1]
    if batch > 1:
        return rows * columns * depth <= _FEW_TERMS
    return columns * depth <= _FEW_TERMS // 2 and product.left.stride(-2) == 1


def _in_integers(scope: CpuScope, product: Product, result: Expr) -> _ProductForm | None:
    microkernel, shape, depth = scope.target.int8, product.shape, product.left.shape[-1]
    codes = int8_operands(microkernel, product.left, product.right, depth)
    repays_packing = shape[1] > scope.costs.few_rows // 2 or scope.is_constant(product.right)
    if not (codes and repays_packing and all(x.uniform_along(-1) for x in codes)):
        return None
    left, right = codes

    def by_row(part: Expr) -> Expr:
        return part.slice(-1, 0, 1).broadcast(shape)

    def by_column(part: Expr) -> Expr:
        return part.slice(-1, 0, 1).swapped.broadcast(shape)

    scaled = result.filled(int8_sum(by_row(left.scale).apply("mul", by_column(right.scale))))
    correction = int8_correction(microkernel, by_row(left.zero), by_column(right.zero), depth)
    products, epilogue = [Product(left.codes, right.codes)], Epilogue(scaled, correction)
    return _ProductForm(microkernel, products, epilogue, zero_point=left.zero)


def _filling_lanes(scope: CpuScope, form: _ProductForm) -> _ProductForm:
    """Few columns change places with many rows."""
    (product,), lanes = form.products, scope.target.lanes
    _, rows, columns = product.shape
    has_long_runs = product.left.shape[-1] >= 2 * lanes or product.left.stride(-2) == 1
    if not (4 * columns <= lanes <= rows and has_long_runs):
        return form
    swapped = Product(product.right, product.left)
    return _ProductForm(form.microkernel, [swapped], Epilogue(form.epilogue.result.swapped))


def _split_k(scope: CpuScope, form: _ProductForm) -> _ProductForm | None:
    """With too few sums to share among the threads, each takes a part of the depth instead.

    The parts must end where the operands' views can be cut, as between groups of scales.
    """
    (product,), threads = form.products, scope.target.threads
    depth, has_groups = product.left.shape[-1], bool(_group_size([product.right]))
    if math.prod(product.shape) >= threads * scope.costs.split_k_sums:
        return None
    # The sums make some tasks too, and each further part makes the second kernel longer.
    sum_tasks = min(max(1, math.prod(product.shape) // scope.costs.split_k_task_sums), threads // 2)
    counts = (
        range(4 * threads // max(sum_tasks, 1), 1, -1) if depth >= scope.costs.split_k_depth else ()
    )
    for count in (count for count in counts if depth % count == 0):
        with suppress(Declined):
            parts = product.split_k(count)
            if has_groups and not _group_size([parts.right]):
                continue
            partial_sums = scope.temporary(DType.f32, count, *product.shape)
            epilogue = Epilogue(scope.store(placeholder(parts.shape), partial_sums))
            second_pass = sum_of_splits(scope, partial_sums, form.epilogue.result)
            return _ProductForm(form.microkernel, [parts], epilogue, second_pass)
    return None


def _group_size(rights: Sequence[Expr]) -> int:
    """Of the scales of quantised weights that can stay compressed, and else 0."""
    affine = [x for x in map(Affine.of, rights) if x]
    return group_size(affine) if len(affine) == len(rights) else 0


def _candidates(region: Region, form: _ProductForm, drawback: str = "") -> Iterator[Candidate]:
    scope, target, left = region.scope, region.scope.target, form.products[0].left
    op = next(op for op in region.ops if op.kind == "MatMul")
    batch, rows, columns = form.epilogue.result.shape
    rights = [product.right.reshape(batch, 1, columns, -1) for product in form.products]
    family = "gated_matmul" if len(rights) > 1 else "matmul"

    def candidate(method: Method, drawback: str) -> Candidate:
        def emit() -> list[Step]:
            k = scope.kernel(form.epilogue.result.destination)
            steps = [*method.write(k, form.epilogue), k.finish(region.ops, family + method.name)]
            return [*steps, form.second_pass.step(scope, region.ops)] if form.second_pass else steps

        name = family + method.name + ("_split_k" if form.second_pass else "")
        return region.candidate(name, emit, method.cycles / len(rights), drawback)

    is_constant = all(map(scope.is_constant, rights))
    has_few_rows = rows <= scope.costs.few_rows and not form.microkernel.is_integer
    if is_constant and has_few_rows and _group_size(rights):
        panels = compressed_panels(target, rights, form.microkernel, rows)
        yield candidate(_on_compressed(scope, op, left, panels), drawback)
        drawback = drawback or "it would read the weights from memory as floats"
    panels = Panels.for_rows(rights, form.microkernel, target.lanes, rows)
    if scope.graph.is_open and is_constant:
        tile = steady_tile(form.microkernel, target.lanes, rows, columns, len(rights))
        panels = replace(panels, tile=tile)
    if paired := paired_method(scope, op, left, panels):
        yield candidate(paired, drawback)
        drawback = drawback or (FORCED if scope.winograd == "always" else "")
    if strassen := strassen_method(scope, op, left, panels):
        is_slight = scope.graph.is_open and rows < _LEAST_OPEN_STRASSEN_ROWS
        own_drawback = "short inputs would need other kernels" if is_slight else ""
        yield candidate(strassen, drawback or own_drawback)
    name, rhs = form.microkernel.suffix, partial(matrix_rhs, scope, op, panels, rows)
    lhs = partial(matrix_lhs, target, left, panels)
    chained = chained_method(scope, op, name, panels, rows, form.zero_point, lhs)
    yield candidate(chained or matrix_method(scope, name, left, panels, rhs), drawback)


def _on_compressed(scope: CpuScope, op: Op, left: Expr, panels: Panels) -> Method:
    affine = [x for x in map(Affine.of, panels.operands) if x]
    name = f"_int{affine[0].dtype.bits}_weights"
    return matrix_method(scope, name, left, panels, lambda: Compressed(scope, op, panels, affine))
