"""Between types in memory and in registers, where floats are f32 and integers 32 bits wide."""

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.vector.ir import IrValue


def from_memory(raw: IrValue, dtype: DType) -> IrValue:
    k = raw.k
    match dtype:
        case DType.f32:
            return raw
        case DType.f16:
            return raw.cast("fpext", "float")
        case DType.bf16:
            return (raw.cast("zext", "i32") << 16).bitcast(k.floats)
        case DType.f8_e5m2:
            return from_memory((raw.cast("zext", "i16") << 8).bitcast(raw.like("half")), DType.f16)
        case DType.f8_e4m3:
            bits = raw.cast("zext", "i16")
            scaled = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).bitcast(raw.like("half"))
            is_nan = (bits & 0x7F).equals(0x7F)
            return k.select(is_nan, float("nan"), from_memory(scaled, DType.f16) * 256.0)
        case DType.boolean:
            return raw.differs(0)
    return raw.cast("sext" if dtype.startswith("s") else "zext", "i32")


def to_memory(value: IrValue, dtype: DType, exact: bool = False) -> IrValue:
    """The bits that stand for `value` in memory. `exact` says that no rounding is needed.

    Integers are in range already, and so are 8-bit floats: their ops round them.
    """
    k = value.k
    match dtype:
        case DType.f32:
            return value
        case DType.f16:
            return value.cast("fptrunc", "half")
        case DType.bf16 if exact:
            return (value.bitcast(k.integers) >> 16).cast("trunc", "i16")
        case DType.bf16:
            return (k.unit.to_bf16 or nearest_bf16)(value)
        case DType.f8_e5m2:
            return (to_memory(value, DType.f16).bitcast(value.like("i16")) >> 8).cast("trunc", "i8")
        case DType.f8_e4m3:
            bits = to_memory(value * (1 / 256), DType.f16).bitcast(value.like("i16"))
            byte = bits >> 7 & 0x7F | bits >> 8 & 0x80
            return k.select(value.differs(value), 0x7F, byte).cast("trunc", "i8")
        case DType.boolean:
            return value.cast("zext", "i8")
    return value.cast("trunc", f"i{dtype.bits}")


def nearest_bf16(value: IrValue) -> IrValue:
    bits = value.bitcast(value.k.integers)
    nearest = bits + 0x7FFF + (bits >> 16 & 1)
    return (value.k.select(value.differs(value), bits | 1 << 22, nearest) >> 16).cast(
        "trunc", "i16"
    )
