"""The values on which a spelt-out form must agree with the op that would replace it.

An array has one axis for the trials, and then a short one for each dimension of the frame.
"""

import functools

import numpy as np

from jaxgraph.graph import Shape
from jaxgraph.passes.raising.frames import Dims, Frame
from jaxgraph.reference import Array

# From far below any epsilon to far above any bound, so that each of them shows.
# The signs give means on both sides of 0.
_SCALES = (0.0, 1e-9, -1e-6, 1e-3, -0.3, 1.0, -2.0, 4.0, -30.0, 1e3, -1e6, 1e12)
_ROW = np.array([0.9, -1.3, 0.25, 1.7, -0.55])  # well spread, so that no variance cancels
_LOWEST = float(np.finfo(np.float32).min)

# Each further trial puts a few special values into one operand.
_SPECIAL = [
    *(("x", values) for values in ([np.nan], [np.inf], [-np.inf], [np.inf, -np.inf])),
    *(("gamma", [value]) for value in (np.nan, np.inf, 0.0)),
    *(("dy", [value]) for value in (np.nan, np.inf)),
    ("mask", [-1.0] * len(_ROW)),
    ("logits", [_LOWEST]),
    *(("logits", [value] * len(_ROW)) for value in (-np.inf, np.inf, _LOWEST, 1.0)),
]
_TRIALS = len(_SCALES) + len(_SPECIAL)
ZEROS = _SCALES.index(0.0)  # the trial in which x is 0
ORDINARY = _SCALES.index(1.0)

# Where infinite terms of a gradient meet, the order of the sum decides between inf and NaN.
INFINITE_TERMS = np.array(
    [False] * len(_SCALES) + [name in ("gamma", "dy") and np.inf in x for name, x in _SPECIAL]
)


def shape_of(frame: Frame, dims: Dims) -> Shape:
    longest = max(frame.row or frame.dims, default=None)
    sizes = (1 if dim not in dims else len(_ROW) if dim == longest else 2 for dim in frame.dims)
    return (_TRIALS, *sizes)


def sample(name: str, frame: Frame, dims: Dims) -> Array:
    """For the operand called x, logits, mask, gamma, beta or dy."""
    return _sample(name, shape_of(frame, dims))


@functools.lru_cache(maxsize=256)
def _sample(name: str, shape: Shape) -> Array:
    values = np.random.default_rng(list(name.encode())).uniform(0.6, 1.4, shape)
    longest = 1 + int(np.argmax(shape[1:]))
    rows = np.moveaxis(values, longest, -1)
    is_data = name in ("x", "logits")
    rows *= (_ROW if is_data or name == "mask" else _ROW[::-1])[: shape[longest]]
    if is_data:
        for trial, scale in enumerate(_SCALES):
            rows[trial] *= scale
    for trial, (operand, special) in enumerate(_SPECIAL, len(_SCALES)):
        if operand == name or (operand == "x" and is_data):
            if len(special) == len(_ROW):
                rows[trial] = special[0]
            else:
                rows[(trial, *[0] * (rows.ndim - 2))][: len(special)] = special
    values.flags.writeable = False
    return values
