"""All that the rest of the code knows of an op kind. Each `@op` declares its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from jaxgraph.graph import Op, Order, Tensor
from jaxgraph.ops.sizes import Gives, Wants, gives_times, wants_size

Form = Literal[
    "moves",  # the result holds the elements of the one input, in another place or type
    "elementwise",  # each element comes from the matching ones of operands that broadcast
    "local",  # each comes from a few others, such as its channel's parameters
    "reduces",  # some come from a sum, product or extreme over an axis or a window
    "product",  # a matrix product or a convolution
    "unknown",  # it may do any of these
]
# The groups in which oneDNN puts kinds. A gradient is in the family of its forward op.
Family = Literal[
    "unary", "binary", "matmul", "convolution", "convtranspose", "pooling", "interpolate",
    "reduction", "softmax", "batch_norm", "misc",
]  # fmt: skip
Role = Literal[
    "data",
    "gradient",
    "result",  # of the forward op, as an input of its gradient
    "weights", "bias",  # of a product
    "term", "subtrahend",  # the result is about as large as these are together
    "condition",  # picks among the terms
    "compared",  # only its difference from the other operand counts
    "factor", "divisor",
    "multiplicands",  # many of its elements are multiplied together
    "slope",
    "gain", "shift", "mean", "variance",  # of a normalization
    "scale", "zero_point",  # of a quantization
    "seed", "probability",
    "index",  # positions in the data
    "shape",  # sizes or axes, for which an attribute stands
]  # fmt: skip
Orders = Mapping[int, Order]  # by tensor id


def one_per_element(node: Op) -> int:
    return max(tensor.size for tensor in (*node.inputs, *node.outputs))


def no_arithmetic(node: Op) -> int:
    return 0


def row_major(node: Op, result: Tensor, orders: Orders) -> Order:
    return tuple(range(result.rank))


def like_an_operand(node: Op, result: Tensor, orders: Orders) -> Order:
    """That of the first operand with the result's shape, or else row-major."""
    alike = (orders[operand.id] for operand in node.inputs if operand.shape == result.shape)
    return next(alike, row_major(node, result, orders))


def channels_last(node: Op, result: Tensor, orders: Orders) -> Order:
    if node.attrs["data_format"] == "NCX":
        return (0, *range(2, result.rank), 1)
    return like_an_operand(node, result, orders)


def first_input(node: Op, position: int) -> bool:
    return position == 0


def first_two_inputs(node: Op, position: int) -> bool:
    return position < 2 and node.inputs[position].rank == node.inputs[0].rank


@dataclass(frozen=True)
class Traits:
    """The defaults promise nothing, so they are safe for any op."""

    form: Form = "unknown"
    family: Family = "misc"
    built_in: bool = False  # set on registering
    gradient_of: str = ""  # the forward kind
    inverse: str = ""  # the kind that undoes it, given the same parameters
    converts: Literal["", "cast", "quantize", "dequantize"] = ""
    normalizes: Literal["", "rows", "channels"] = ""
    commutative: bool = False
    permutes: bool = False  # whether it moves elements out of their row-major order
    embeds: bool = False  # whether its inputs are parts of its result, so smaller but not repeated
    cheap: bool = False  # so that each of several readers may repeat it
    checks_range: bool = False  # whether a call fails unless its input lies from `min` to `max`
    has_effects: bool = False  # so that it runs in every call, even on constants

    # The memory order that suits a result, given those of the tensors before it.
    order: Callable[[Op, Tensor, Orders], Order] = like_an_operand
    # Whether the first axis of the input at a position is the op's batch.
    batched: Callable[[Op, int], bool] = first_input
    shape_attribute: str = ""  # gives the result's shape, where the inputs do not
    f32_parameters: bool = False  # whether parameters and statistics stay f32 beside narrow data

    flops: Callable[[Op], int] = one_per_element
    terms: Callable[[Op], int] | None = None  # how many go into one result, if it reduces
    cancels: bool = True  # whether its rounding errors can be large beside its result

    # What test data goes by.
    roles: Sequence[Role] = ("data",)  # of each input; the last holds for any further ones
    wants: Wants = wants_size(None)  # noqa: RUF009
    gives: Gives = gives_times(1.0)  # noqa: RUF009
    # The size of a sum over that of its terms, given their number and whether they have one sign.
    growth: Callable[[int, bool], float] | None = None
    sign: Literal["any", "kept", "non_negative"] = "any"  # "kept" is that of the first input
    saturates: bool = False  # or overflows, for operands beyond a few units

    @property
    def moves(self) -> bool:
        return self.form == "moves"

    @property
    def elementwise(self) -> bool:
        return self.form == "elementwise"

    @property
    def may_reduce(self) -> bool:
        return self.form in ("reduces", "unknown")

    @property
    def product(self) -> bool:
        return self.form == "product"

    @property
    def convolves(self) -> bool:
        return self.family in ("convolution", "convtranspose")

    @property
    def makes_weights(self) -> bool:
        """Whether it is the gradient of a product's weights."""
        return self.product and bool(self.gradient_of) and "weights" not in self.roles

    @property
    def is_quantization(self) -> bool:
        """In either direction."""
        return self.converts in ("quantize", "dequantize")

    @property
    def has_static_scales(self) -> bool:
        return self.is_quantization and "scale" not in self.roles

    def role(self, position: int) -> Role:
        return self.roles[min(position, len(self.roles) - 1)]
