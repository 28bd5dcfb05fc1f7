"""Element types, under oneDNN's names, and those that only a JAX function brings."""

from enum import StrEnum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np


class DType(StrEnum):
    f32 = "f32"
    bf16 = "bf16"
    f16 = "f16"
    f8_e5m2 = "f8_e5m2"
    f8_e4m3 = "f8_e4m3"
    s64 = "s64"
    s32 = "s32"
    s8 = "s8"
    u8 = "u8"
    s4 = "s4"
    u4 = "u4"
    boolean = "boolean"
    # No file holds these, and only opaque ops compute on them.
    f64 = "f64"
    c64 = "c64"
    c128 = "c128"
    s16 = "s16"
    u16 = "u16"
    u32 = "u32"
    u64 = "u64"

    @property
    def is_foreign(self) -> bool:
        return self in _FOREIGN

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY[self]

    @cached_property
    def bits(self) -> int:
        return 4 if self in (DType.s4, DType.u4) else 8 * self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.startswith(("f", "bf"))

    @property
    def is_integer(self) -> bool:
        return self.startswith(("s", "u"))


_FOREIGN: dict[DType, np.dtype[Any]] = {
    DType.f64: np.dtype(np.float64),
    DType.c64: np.dtype(np.complex64),
    DType.c128: np.dtype(np.complex128),
    DType.s16: np.dtype(np.int16),
    DType.u16: np.dtype(np.uint16),
    DType.u32: np.dtype(np.uint32),
    DType.u64: np.dtype(np.uint64),
}
_NUMPY: dict[DType, np.dtype[Any]] = {
    DType.f32: np.dtype(np.float32),
    DType.bf16: np.dtype(ml_dtypes.bfloat16),
    DType.f16: np.dtype(np.float16),
    DType.f8_e5m2: np.dtype(ml_dtypes.float8_e5m2),
    DType.f8_e4m3: np.dtype(ml_dtypes.float8_e4m3fn),
    DType.s64: np.dtype(np.int64),
    DType.s32: np.dtype(np.int32),
    DType.s8: np.dtype(np.int8),
    DType.u8: np.dtype(np.uint8),
    DType.s4: np.dtype(ml_dtypes.int4),
    DType.u4: np.dtype(ml_dtypes.uint4),
    DType.boolean: np.dtype(np.bool_),
    **_FOREIGN,
}
FILE_TYPES = tuple(dtype for dtype in DType if not dtype.is_foreign)
BY_NUMPY = {dtype.numpy: dtype for dtype in DType}
