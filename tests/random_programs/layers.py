"""Products, convolutions, pools, reductions and arithmetic. Blocks map float arrays to others."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from random_programs.scope import ranked


def dense(s, x):
    depth, width = x.shape[-1], s.width()
    y = s.pick(
        lambda: x @ s.weights(depth, width, terms=depth),
        lambda: jnp.dot(x, s.weights(width, depth, terms=depth).T),
        lambda: jnp.tensordot(x, s.weights(depth, 2, width, terms=depth), 1),
        lambda: jnp.matmul(x, s.weights(depth, width, terms=depth), precision="highest"),
        lambda: x @ s.constant(depth, width, dtype=x.dtype) / 4,
        lambda: x @ s.weights(depth, terms=depth),
        lambda: jnp.matmul(
            x, s.weights(depth, width, terms=depth), preferred_element_type=_accumulator(x)
        ).astype(x.dtype),
    )()
    if s.chance(0.2):
        s.also_return(y)
    return y + s.normal(y.shape[-1]) if s.chance() else y


def gated(s, x):
    depth, width = x.shape[-1], s.width()
    if s.chance():
        gate, up = (x @ s.weights(depth, width, terms=depth) for _ in range(2))
    else:
        gate, up = jnp.split(x @ s.weights(depth, 2 * width, terms=depth), 2, -1)
    return s.pick(jax.nn.silu, jax.nn.gelu, jax.nn.sigmoid)(gate) * up


def einsum(s, x):
    """Each axis of `x` is kept, summed over or shared as a batch, and all orders are shuffled."""
    left = "abcde"[: x.ndim]
    sizes = dict(zip(left, x.shape, strict=True)) | {"y": s.between(1, 3), "z": s.width()}
    roles = {axis: s.pick("kept", "kept", "summed", "batch") for axis in left}
    roles[s.pick(*left)] = "summed"
    new = s.pick("z", "z", "z", "yz", "")
    right = "".join(s.shuffled([*(a for a in left if roles[a] != "kept"), *new]))
    result = "".join(s.shuffled([*(a for a in left if roles[a] != "summed"), *new]))
    if max(math.prod(sizes[a] for a in axes) for axes in (right, result)) > 300_000:
        sizes["z"] = 3
    terms = math.prod(sizes[a] for a in left if roles[a] == "summed")
    w = s.weights(*(sizes[a] for a in right), terms=terms)
    if s.chance():
        return jnp.einsum(f"{right},{left}->{result}", w, x)
    return jnp.einsum(f"{left},{right}->{result}", x, w)


def gram(s, x):
    x = ranked(x, s.between(2, 3))[..., :96, :]
    return (x @ x.mT if s.chance() else x.mT @ x) / x.shape[-1]


def convolution(s, x):
    x = ranked(x, s.pick(3, 4, 4, 4, 4, 5))
    plane, channels = x.shape[1:-1], x.shape[-1]
    groups = s.pick(1, 1, 1, channels, math.gcd(channels, 4))
    filters = s.width() if groups == 1 else groups * s.pick(1, 1, 2, 4 if groups < 5 else 1)
    taps = s.pick(1, 3, 3, 5 if len(plane) < 3 else 2, 0)
    kernel = [taps or s.between(1, 4) for _ in plane]
    strides, dilations, spread = (_steps(s, plane, chance) for chance in (0.3, 0.2, 0.12))
    padding = s.pick("SAME", "SAME", "VALID", "SAME_LOWER", None)
    fits = all(d * (k - 1) < n for n, k, d in zip(plane, kernel, dilations, strict=True))
    if not (padding and fits) or max(spread) > 1:
        padding = [
            _padding(s, n, d * (k - 1) + 1)
            for n, k, d in zip(plane, kernel, dilations, strict=True)
        ]
    spatial = "DHW"[-len(plane) :]
    usual = f"N{spatial}C"
    data, result = (s.pick(usual, usual, f"NC{spatial}", _jumbled(s, usual)) for _ in range(2))
    result = data if s.chance(0.8) else result
    form = s.pick(f"{spatial}IO", f"OI{spatial}", f"O{spatial}I", f"IO{spatial}")
    sizes = dict(zip(spatial, kernel, strict=True)) | {"I": channels // groups, "O": filters}
    w = s.weights(*(sizes[a] for a in form), terms=sizes["I"] * math.prod(kernel))
    y = lax.conv_general_dilated(
        jnp.einsum(f"{usual}->{data}", x),
        w,
        strides,
        padding,
        spread,
        dilations,
        (data, form, result),
        groups,
    )
    y = jnp.einsum(f"{result}->{usual}", y)
    return y + s.normal(filters) if s.chance() else y


def padded_convolution(s, x):
    """Only zeros around the plane may join the convolution's own padding."""
    x = ranked(x, 4)
    pads = [(0, 0), (1, 1), (s.between(1, 2), 1), (0, s.pick(0, 0, 0, 1))]
    how = s.pick({}, {}, {"constant_values": 1}, {"mode": "edge"}, {"mode": "wrap"})
    x = jnp.pad(x, pads, **how)
    w = s.weights(3, 3, x.shape[-1], s.width(), terms=9 * x.shape[-1])
    strides, padding = (s.between(1, 2),) * 2, s.pick("VALID", "SAME")
    return lax.conv_general_dilated(x, w, strides, padding, None, None, ("NHWC", "HWIO", "NHWC"))


def transposed_convolution(s, x):
    x = ranked(x, s.between(3, 4))
    kernel, flipped = [s.between(1, 4)] * (x.ndim - 2), s.chance()
    channels = [x.shape[-1], s.pick(3, 8, 16)][:: -1 if flipped else 1]
    w = s.weights(*kernel, *channels, terms=x.shape[-1] * kernel[0])
    strides = [s.pick(1, 2, 2, 3)] * len(kernel)
    return lax.conv_transpose(x, w, strides, s.pick("SAME", "VALID"), transpose_kernel=flipped)


def pool(s, x):
    x = ranked(x, s.pick(3, 4, 4, 4))
    axes = s.pick(range(1, x.ndim - 1), range(1, x.ndim - 1), range(2, x.ndim), [x.ndim - 1])
    size, step = s.between(2, 3), s.between(1, 3)
    window = [min(size, n) if a in axes else 1 for a, n in enumerate(x.shape)]
    strides = [step if a in axes else 1 for a in range(x.ndim)]
    padding = s.pick("SAME", "VALID", [(s.between(0, k - 1), s.between(0, k - 1)) for k in window])

    def over(x, start, combine):
        return lax.reduce_window(x, start, combine, window, strides, padding)

    return s.pick(
        lambda: over(x, -jnp.inf, lax.max),
        lambda: over(x, -jnp.inf, lax.max),
        lambda: over(x, jnp.inf, lax.min),
        lambda: over(x, 0.0, lax.add),
        lambda: over(x, 0.0, lax.add) / math.prod(window),
        lambda: over(x, 0.0, lax.add) / over(jnp.ones_like(x), 0.0, lax.add),
    )()


def resize(s, x):
    x = ranked(x, 4)
    shape = (x.shape[0], s.between(2, 20), s.pick(2 * x.shape[2], 7), x.shape[3])
    return jax.image.resize(x, shape, s.pick("nearest", "linear"))


def reduction(s, x):
    axes = tuple(s.shuffled(range(x.ndim))[: s.pick(1, 1, 1, 2, x.ndim)])
    reduce = s.pick(
        jnp.sum,
        jnp.mean,
        jnp.max,
        jnp.min,
        jnp.var,
        jax.nn.logsumexp,
        lambda x, *axes, **how: jnp.sqrt(jnp.sum(x * x, *axes, **how) + 1),
        lambda x, *axes, **how: jnp.prod(1 + jnp.tanh(x) / 64, *axes, **how),
        lambda x, *axes, **how: jnp.sum(x, *axes, where=s.mask(*x.shape), **how),
        lambda x, *axes, **how: jnp.max(x, *axes, initial=0.5, **how),
    )
    if s.chance(0.4):
        return reduce(x, axes)
    kept = reduce(x, axes, keepdims=True)
    if s.chance(0.3):
        s.also_return(kept)
    return x - kept if s.chance() else x * jnp.tanh(kept)


def cumulative(s, x):
    axis = s.between(0, x.ndim - 1)
    return s.pick(lax.cumsum, lax.cummax)(x, axis, s.chance()) / math.sqrt(x.shape[axis])


UNARY = (
    jnp.tanh,
    jnp.abs,
    jnp.negative,
    jnp.square,
    jnp.arctan,
    jnp.arcsinh,
    lax.erf,
    lax.erfc,
    lambda x: jnp.sin(jnp.clip(x, -9, 9)),
    lambda x: jnp.cos(jnp.clip(x, -9, 9)),
    lambda x: jnp.exp(-jnp.abs(x)),
    lambda x: jnp.exp2(jnp.minimum(x, 2)),
    lambda x: jnp.expm1(jnp.minimum(x, 1)),
    lambda x: jnp.log1p(x * x),
    lambda x: jnp.log(jnp.abs(x) + 0.5),
    lambda x: lax.rsqrt(x * x + 1),
    lambda x: (jnp.abs(x) + 0.5) ** 0.75,
    lambda x: (jnp.abs(x) + 1) ** -2,
    lambda x: x**3 / 4,
    lambda x: 1 / (1 + x * x),
    lambda x: 2 - x / 3,
    lambda x: x * 0 + x * 1,
    lambda x: jnp.clip(x, -0.5, 1),
    lambda x: jnp.where(x > 0, x, 0.25 * x),
    lambda x: x * lax.stop_gradient(jnp.tanh(x)),
    lambda x: jnp.nan_to_num(x, nan=1, posinf=2, neginf=-2),
)
BINARY = (
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.maximum,
    jnp.minimum,
    jnp.logaddexp,
    lambda x, y: x / (1 + jnp.abs(y)),
    lambda x, y: (x - y) ** 2,
    lambda x, y: jnp.where(x < y, y, x),
)


def arithmetic(s, x):
    values = [x]
    for _ in range(s.between(1, 5)):
        if s.chance():
            values.append(s.pick(*UNARY)(values[-1]))
            continue
        shape = [s.pick(n, n, 1) for n in x.shape[s.between(0, x.ndim) :]]
        other = s.pick(*values) if s.chance(0.4) else s.normal(*shape, specials=True)
        values.append(s.pick(*BINARY)(*s.shuffled([values[-1], other])))
    if s.chance(0.3):
        s.also_return(s.pick(*values))
    return values[-1]


def narrowed(s, x):
    """Mixed precision. Only an argument is rounded, since a computed value may lie on a tie."""
    narrow = s.fixed(lambda rng: rng.standard_normal(x.shape, np.float32))
    return x * narrow.astype(s.pick(jnp.bfloat16, jnp.float16)).astype(x.dtype)


def _accumulator(x):
    return jnp.promote_types(x.dtype, jnp.float32)


def _steps(s, plane, chance):
    return [s.between(1, 3) for _ in plane] if s.chance(chance) else [1] * len(plane)


def _padding(s, size, reach):
    before = s.between(-1 if size > 2 else 0, reach)
    return before, max(s.between(-1 if size > 2 else 0, reach), reach - size - before)


def _jumbled(s, letters):
    return "".join(s.shuffled(letters))


BLOCKS = {
    dense: 6,
    gated: 1,
    einsum: 6,
    gram: 1,
    convolution: 6,
    padded_convolution: 1,
    transposed_convolution: 1,
    pool: 3,
    resize: 0.5,
    reduction: 4,
    cumulative: 0.5,
    arithmetic: 5,
    narrowed: 0.5,
}
