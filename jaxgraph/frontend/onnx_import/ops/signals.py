"""Fourier transforms, mel filters, and the noise that synthesisers draw."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import Array, lax

from jaxgraph.frontend.onnx_import.ops.indexing import picked
from jaxgraph.frontend.onnx_import.ops.registry import Either, Ints, Node, op
from jaxgraph.frontend.onnx_import.values import Known, Value, numpy_type
from jaxgraph.graph import GraphError
from jaxgraph.ops.attributes import resolve_axis

_MOST_ELEMENTS = 1 << 28  # of a table that NumPy makes while tracing
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def _check_table(shape: Ints) -> None:
    if np.prod(shape, dtype=np.float64) > _MOST_ELEMENTS:
        raise GraphError(f"the shape {list(shape)} has more than {_MOST_ELEMENTS} elements")


@op("DFT")
def dft(
    x: Array,
    dft_length: Known | None = None,
    axis: Known | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Array:
    """The last axis holds a real part, and maybe an imaginary one."""
    usual = 1 if node.version < 20 else -2
    along = resolve_axis(usual if axis is None else int(axis.item()), x.ndim)
    length = None if dft_length is None else int(dft_length.item())
    parts = jnp.unstack(x.astype(np.float64), axis=-1)  # in f32, large terms drown a small one
    signal = parts[0] if len(parts) == 1 else lax.complex(*parts)
    if inverse and onesided:
        return jnp.fft.irfft(signal, length, along)[..., None].astype(x.dtype)
    transform = jnp.fft.ifft if inverse else jnp.fft.rfft if onesided else jnp.fft.fft
    y = transform(signal, length, along)
    return jnp.stack([y.real, y.imag], -1).astype(x.dtype)


@op("STFT")
def stft(
    x: Array,
    frame_step: Known,
    window: Array | None = None,
    frame_length: Known | None = None,
    *,
    onesided: int = 1,
    node: Node,
) -> Array:
    x = x[..., None] if x.ndim == 2 else x
    length = x.shape[1] if window is None else len(window)
    length = length if frame_length is None else int(frame_length.item())
    starts = range(0, x.shape[1] - length + 1, int(frame_step.item()))
    _check_table([len(starts), length])
    frames = picked(x, [np.add.outer(starts, np.arange(length)).astype(np.int32)], 1)
    frames = frames if window is None else frames * window[:, None]
    return dft(frames, None, np.array(2), onesided=onesided, node=node)


@op("MelWeightMatrix")
def mel_weight_matrix(
    filters: Known,
    dft_length: Known,
    rate: Known,
    low: Known,
    high: Known,
    *,
    output_datatype: int = 1,
) -> Known:
    _check_table([int(filters) + 2, int(dft_length) // 2 + 1])
    first, last = (np.log1p(float(hertz) / 700) for hertz in (low, high))
    edges = 700 * np.expm1(np.linspace(first, last, int(filters) + 2, endpoint=False))
    edges = (dft_length + 1) * edges // rate
    bins, (left, centre, right) = (
        np.arange(dft_length // 2 + 1)[:, None],
        (edges[:-2], edges[1:-1], edges[2:]),
    )
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.where(bins < centre, rising, falling))
    return weights.clip(0).astype(numpy_type(output_datatype))


def draws_anew(node: ir.Node) -> bool:
    """Whether it needs the call's seed."""
    seed = node.attributes.get("seed")
    return node.op_type.startswith("Random") and (seed is None or seed.is_ref())


def _noise(distribution: str, shape: Ints, seed: float | None, node: Node) -> Either:
    """Of the standard distribution. A node with a seed of its own draws once, while tracing."""
    _check_table(shape)
    if seed is None:
        return getattr(jax.random, distribution)(node.random_key(), shape, np.float32)
    generator = np.random.default_rng(zlib.crc32(repr(seed).encode()))
    return getattr(generator, distribution)(size=shape)


def _noise_type(like: Value | None, dtype: int) -> np.dtype[Any]:
    return like.dtype if like and not dtype else numpy_type(dtype or 1)


@op("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Value | None = None,
    *,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Ints = (),
    node: Node,
) -> Either:
    noise = _noise("normal", like.shape if like else shape, seed, node)
    return (noise * scale + mean).astype(_noise_type(like, dtype))


@op("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Value | None = None,
    *,
    dtype: int = 0,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Ints = (),
    node: Node,
) -> Either:
    if any(use.node.op_type in _COMPARISONS for use in node.proto.outputs[0].uses()):
        raise GraphError(
            "a comparison makes Bernoulli samples of it, and sampling is not supported",
            hint="make the random numbers an input of the model",
        )
    noise = _noise("uniform", like.shape if like else shape, seed, node)
    return (noise * (high - low) + low).astype(_noise_type(like, dtype))
