"""AArch64 with NEON and its dot product of bytes. No other file names its instructions."""

import ctypes
import sys
from dataclasses import replace

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.target.costs import NEON
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.plain import permuted_in_memory, plain_microkernel
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector.ir import Instruction, IrFunction, IrValue, VectorUnit
from jaxgraph.kernels.cpu.vector.pointer import masked_load, masked_store
from jaxgraph.kernels.machine import Caches

_BYTES = "<16 x i8>"
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_YIELD = 1  # among the hints


def has_dot_product() -> bool:
    """Of the host, which LLVM does not tell. Every Arm Mac has it, and Armv8.2 cores as a rule."""
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)
    return sys.platform == "darwin"


def describe(cpu: str, caches: Caches, threads: int) -> Target:
    f32 = plain_microkernel(_UNIT, NEON)
    int8 = replace(f32, name="int8", lhs=DType.s8, rhs=DType.s8, per_word=4, multiply_add=SDOT)
    return Target(
        name="neon",
        architecture="aarch64",
        cpu=cpu,
        # LLVM would take SVE from the CPU's name, even where the system has turned it off.
        features="+neon,+dotprod,-sve,-sme",
        unit=_UNIT,
        microkernels=(int8, f32),
        costs=NEON,
        caches=caches,
        threads=threads,
        is_fitted=False,
    )


def described(threads: int = 2) -> Target:
    """A Neoverse N1, as in Graviton2 and Ampere Altra, whatever the host is."""
    return describe("neoverse-n1", Caches(64 << 10, 1 << 20, 32 << 20), threads)


def _sdot(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    operands = (x.bitcast(_BYTES) for x in (left, right))
    return total.k.call(total.type, "llvm.aarch64.neon.sdot.v4i32.v16i8", total, *operands)


def _sdot_twin(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    for shift in range(0, 32, 8):
        total += (left << shift).binary("ashr", 24) * (right << shift).binary("ashr", 24)
    return total


def _tbl(picks: IrValue, *vectors: IrValue) -> IrValue:
    """It picks bytes, so each lane names the four of its float."""
    count = len(vectors)
    byte_picks = (picks & count * picks.lanes - 1) * 0x04040404 + 0x03020100
    operands = (x.bitcast(_BYTES) for x in (*vectors, byte_picks))
    picked = picks.k.call(_BYTES, f"llvm.aarch64.neon.tbl{count}.v16i8", *operands)
    return picked.bitcast(vectors[0].type)


SDOT = Instruction(_sdot, _sdot_twin)
TBL = Instruction(_tbl, permuted_in_memory)


def _to_integers(x: IrValue) -> IrValue:
    """The saturating conversion is one instruction here, and gives 0 for a NaN."""
    return x.k.call(x.k.integers, "llvm.fptosi.sat.v4i32.v4f32", x)


def _nearest_int(x: IrValue) -> IrValue:
    return _to_integers(x.k.intrinsic("roundeven", x.k.intrinsic("maxnum", x, -(2.0**31))))


def _pause(k: IrFunction) -> None:
    if not k.unit.is_emulated:
        k.call("void", "llvm.aarch64.hint", k.lift(_YIELD, "i32"))


def _tick_rate(k: IrFunction) -> IrValue:
    """The counter is a timer here, of 24 MHz to 1 GHz."""
    if k.unit.is_emulated:
        return k.lift(3000)
    register = IrValue(k, "metadata", '!{!"cntfrq_el0"}')
    return k.call("i64", "llvm.read_volatile_register.i64", register) // 1_000_000


_UNIT = VectorUnit(
    lanes=4,
    registers=32,
    attributes="",
    split_power=fn.split_power,
    scale=lambda x, power: fn.times_power_of_two(x, _to_integers(power)),
    decay=fn.decay,
    nearest_int=_nearest_int,
    permute=TBL,
    permute_sources=2,
    # NEON has no masks, so LLVM moves a tail lane by lane: with no branch if its length is known.
    load_tail=masked_load,
    store_tail=masked_store,
    store_fence=lambda k: k.do("fence seq_cst"),
    spin_pause=_pause,
    tick_rate=_tick_rate,
)
