"""A convolution's weights, and what it applies to its sums: a bias, or a folded batch norm."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxgraph.graph import DType, Op, Shape, Tensor
from jaxgraph.kernels.cpu.expr.nodes import Expr
from jaxgraph.kernels.cpu.image import TRANSPOSED_KINDS, as_output, as_taps
from jaxgraph.kernels.cpu.region import Region
from jaxgraph.kernels.step import Step
from jaxgraph.ops.norms.channels import batch_norm
from jaxgraph.ops.numerics import as_f32


@dataclass(frozen=True)
class Layer:
    """A convolution, with the constant batch norm after it if any: sums · scale + bias."""

    op: Op
    weights: Expr  # [groups, taps, output channels, input channels]
    scale: Expr | None  # this and `bias` are [groups, 1, output channels]
    bias: Expr | None
    output: Tensor
    steps: tuple[Step, ...] = ()  # to be folded

    @staticmethod
    def of(region: Region, op: Op) -> "Layer":
        scope, weights = region.scope, as_taps(op, region.read(op.inputs[1], weights=True))
        weights = weights.swapped if op.kind in TRANSPOSED_KINDS else weights
        shape = weights.shape[0], 1, weights.shape[2]
        biases = op.inputs[2:] if op.kind in ("Convolution", "ConvTranspose") else ()
        region.add(op)
        norm = scope.only_reader(op.outputs[0])
        if (
            norm
            and norm.kind == "BatchNormInference"
            and op.outputs[0].dtype.bits > 8  # or its rounding would be skipped
            and norm.attrs["data_format"] == op.attrs["data_format"]
            and all(t.id in scope.constants for t in (*norm.inputs[1:], *biases))
        ):
            region.add(norm)
            results = scope.temporary(DType.f32, *shape), scope.temporary(DType.f32, *shape)
            fold = partial(_fold, epsilon=norm.attrs["epsilon"], shape=shape)
            step = Step((norm,), (*norm.inputs[1:], *biases), results, fold, repr(fold.keywords))
            scale, shift = map(scope.load, results)
            return Layer(op, weights, scale, shift, norm.outputs[0], (step,))
        bias = next((region.read(t, size=op.outputs[0].size).reshape(*shape) for t in biases), None)
        return Layer(op, weights, None, bias, op.outputs[0])

    @property
    def groups(self) -> int:
        return self.weights.shape[0]

    @property
    def channels(self) -> int:
        """Of the output, in each group."""
        return self.weights.shape[2]

    def with_scaled_weights(self) -> "Layer":
        """The scale folded into the weights, unless narrow weights would have to be rounded."""
        if self.scale is None or self.op.inputs[1].dtype != DType.f32:
            return self
        scale = self.scale.broadcast(self.weights.shape, (0, 1, 2))
        return replace(self, weights=self.weights.apply("mul", scale), scale=None)

    def seeds(self, sums: Expr) -> dict[Tensor, Expr]:
        """Its result, from [groups, rows, channels] sums."""
        if self.scale:
            sums = sums.apply("mul", self.scale.broadcast(sums.shape))
        if self.bias:
            sums = sums.apply("add", self.bias.broadcast(sums.shape))
        return {self.output: as_output(self.op, sums)}


def _fold(*parameters: jax.Array, epsilon: float, shape: Shape) -> list[jax.Array]:
    """A batch norm after a bias, as one scale and one shift."""
    gamma, beta, mean, variance, *bias = map(as_f32, parameters)
    zeros = jnp.zeros_like(mean)
    scale = batch_norm(zeros[None] + 1, gamma, None, zeros, variance, epsilon=epsilon)
    shift = batch_norm(sum(bias, zeros)[None], gamma, beta, mean, variance, epsilon=epsilon)
    return [scale.reshape(shape), shift.reshape(shape)]
