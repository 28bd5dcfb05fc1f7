"""`--buffer-prefix`: raw files, named by oneDNN's argument ids, in the place of the fill."""

from __future__ import annotations

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np

from jaxgraph.graph import GraphError, Order, Shape, Tensor
from jaxgraph.graph.files import read_bytes
from jaxgraph.graph.limits import MAX_FILE_BYTES
from jaxgraph.reference import Array

# From dnnl_types.h.
SRC, SRC_1, SRC_2, DST, WEIGHTS, BIAS, DIFF_DST = 1, 2, 3, 17, 33, 41, 145
_POST_OP_BASE = 32768


@dataclass(frozen=True)
class ConvBuffer:
    name: str
    content: bytes = field(repr=False)

    def array(self, tensor: Tensor, shape: Shape, order: Order) -> Array:
        """The values for `tensor`, which the file holds at `shape` with its axes in `order`."""
        if len(self.content) != tensor.nbytes:
            cause = f"it has {len(self.content):,} bytes, and {tensor.type} takes {tensor.nbytes:,}"
            raise GraphError(cause, source=self.name)
        stored = np.frombuffer(self.content, tensor.dtype.numpy).reshape([shape[n] for n in order])
        return stored.transpose(np.argsort(order)).copy()


def post_op_argument(position: int, argument: int) -> int:
    return _POST_OP_BASE * (position + 1) | argument


def read_buffers(prefix: str) -> Mapping[int, ConvBuffer]:
    """Each file `PREFIX.ID.bin`, by its id."""
    buffers = {}
    for name in glob.glob(f"{glob.escape(prefix)}.*.bin"):  # noqa: PTH207
        match = re.fullmatch(r"\.([0-9]{1,9})\.bin", name[len(prefix) :])
        if match and (path := Path(name)).is_file():
            buffers[int(match[1])] = _read(path.resolve(), path.stat().st_mtime_ns)
    if not buffers:
        hint = f"the source is {SRC}, the weights {WEIGHTS} and the bias {BIAS}"
        raise GraphError(f"no file is named {prefix}.ID.bin", hint=hint)
    return buffers


@lru_cache(maxsize=32)
def _read(path: Path, modified_ns: int) -> ConvBuffer:
    """The cases of a sweep share one copy."""
    return ConvBuffer(str(path), read_bytes(path, MAX_FILE_BYTES))
