"""Attention and its gradient, as the kernels take them: in batches, rows (queries) and keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxgraph.kernels.cpu.expr.nodes import Expr, Name, Supplied
from jaxgraph.kernels.cpu.gemm.product import Product
from jaxgraph.kernels.cpu.target.microkernel import MicroKernel

# The placeholders of expressions in [batch, rows, keys].
PRODUCT = Supplied("product")  # of a query and a key
PROBABILITY = Supplied("probability")  # the SoftMax's result
GRADIENT = Supplied("gradient")  # the product of the result's gradient and a value
ROW_TERM = Supplied("row term")  # which the SoftMax's gradient subtracts from all of a row


@dataclass(frozen=True)
class Scoring(Product):
    """A product whose result is [batch, rows, keys]."""

    microkernel: MicroKernel

    @property
    def depth(self) -> int:
        return self.left.shape[-1]


@dataclass(frozen=True)
class Mixing:
    """A product that sums `weights` against `other`, over the keys or over the rows."""

    weights: Expr  # [batch, rows, keys]
    other: Expr  # [batch, columns, keys] over the keys, and [batch, columns, rows] over the rows
    result: Expr  # a store: [batch, rows, columns] over the keys, and else [batch, keys, columns]
    microkernel: MicroKernel

    @property
    def columns(self) -> int:
        return self.other.shape[1]


@dataclass(frozen=True)
class Attention:
    queries: Expr  # [batch, rows, depth]
    keys: Expr  # [batch, keys, depth]
    values: Expr  # [batch, columns, keys]
    scores: Expr  # [batch, rows, keys], from the first product
    weights: Expr | None  # the same shape, from the probabilities, if anything changes them
    result: Expr  # [batch, rows, columns], from the second product
    statistics: Expr | None  # [batch, rows, 1], from the log of the softmax's divisor
    empty_rows_are_zero: bool
    microkernels: tuple[MicroKernel, MicroKernel]
    drops_nan: bool = False  # whether probabilities that are NaN count as 0


@dataclass(frozen=True)
class AttentionGradient:
    sources: Mapping[Name, Scoring]  # of PRODUCT, and of GRADIENT unless only dV is wanted
    scores: Expr | None  # the SoftMax's operand. oneDNN's form has none, as it saves statistics
    row_terms: Expr | None  # whose sum over the keys is ROW_TERM
    over_keys: Sequence[Mixing]  # the gradient of the queries
    over_rows: Sequence[Mixing]  # those of the keys and the values
    stored: Sequence[Expr]  # stores in [batch, rows, keys]: the gradient of a bias
    empty_rows_are_zero: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.sources[PRODUCT].shape

    @property
    def mixings(self) -> list[Mixing]:
        return [*self.over_keys, *self.over_rows]

    @property
    def masked(self) -> Expr:
        """An expression that holds the mask, if there is one."""
        return self.scores or self.mixings[0].weights
