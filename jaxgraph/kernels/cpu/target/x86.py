"""x86-64 with AVX2 or AVX-512. No other file names its instructions.

To add a micro-kernel, write its `Instruction` here and list it in `_microkernels`.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple, replace
from functools import partial

from jaxgraph.graph import DType
from jaxgraph.kernels.cpu.target.costs import UNMEASURED, ZEN3, ZEN5, Costs
from jaxgraph.kernels.cpu.target.description import Target
from jaxgraph.kernels.cpu.target.microkernel import ByteChains, MicroKernel, TileShape
from jaxgraph.kernels.cpu.target.plain import (
    add_product,
    permuted_in_memory,
    plain_microkernel,
    step_cycles,
)
from jaxgraph.kernels.cpu.vector import math as fn
from jaxgraph.kernels.cpu.vector import narrow
from jaxgraph.kernels.cpu.vector.conversions import nearest_bf16
from jaxgraph.kernels.cpu.vector.ir import Instruction, IrFunction, IrValue, VectorUnit
from jaxgraph.kernels.cpu.vector.pointer import (
    load_narrow_by_lanes,
    masked_load,
    masked_store,
    store_narrow_by_lanes,
)
from jaxgraph.kernels.cpu.vector.shuffles import joined
from jaxgraph.kernels.machine import Caches

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_ALL = _AVX512 | {"avx512vnni", "avxvnni", "avx512bf16"}
# The prefixes of the features that each value of JAXGRAPH_MAX_CPU_ISA hides.
LIMITS = {
    "all": (),
    "avx512_vnni": ("avx512bf16", "avx512fp16", "avx10", "amx"),
    "avx512": ("avx512bf16", "avx512fp16", "avx10", "amx", "avx512vnni", "avxvnni"),
    "avx2_vnni": ("avx512", "avx10", "amx", "evex512"),
    "avx2": ("avx512", "avx10", "amx", "evex512", "avxvnni"),
    "none": ("",),
}
# CPUs that code can be written for on any host: LLVM's name, the features, and the caches.
_KNOWN = {
    "zen5": ("znver5", _ALL, Caches(48 << 10, 1 << 20, 32 << 20)),
    "zen3": ("znver3", _AVX2, Caches(32 << 10, 512 << 10, 32 << 20)),
}


def describe(
    cpu: str, features: Mapping[str, bool], caches: Caches, threads: int, limit: str = "all"
) -> Target | None:
    """None if the CPU is no x86, or lacks AVX2."""
    present = {name for name, on in features.items() if on and not name.startswith(LIMITS[limit])}
    if not present >= _AVX2:
        return None
    is_wide = present >= _AVX512
    unit = _avx512_unit(present) if is_wide else _AVX2_UNIT
    costs = (ZEN5 if is_wide else ZEN3) if cpu.startswith("znver") else UNMEASURED
    return Target(
        name="avx512" if is_wide else "avx2",
        architecture="x86_64",
        cpu=cpu,
        features=",".join(("+" if name in present else "-") + name for name in sorted(features)),
        unit=unit,
        microkernels=tuple(_microkernels(unit, costs, present)),
        costs=costs,
        caches=caches,
        threads=threads,
        is_fitted=any(cpu == name for name, _, _ in _KNOWN.values()),
    )


def described(name: str, limit: str = "all", threads: int = 2) -> Target:
    """`zen5` or `zen3`, whatever the host is."""
    cpu, present, caches = _KNOWN[name]
    target = describe(cpu, {each: each in present for each in _ALL}, caches, threads, limit)
    assert target
    return target


def _microkernels(
    unit: VectorUnit, costs: Costs, features: Collection[str]
) -> Iterator[MicroKernel]:
    f32 = plain_microkernel(unit, costs)
    shapes, cycles = f32.shapes, f32.cycles
    if ("avx512vnni" if unit.lanes == 16 else "avxvnni") in features:
        yield MicroKernel("int8", DType.u8, DType.s8, 4, VPDPBUSD, shapes, cycles)
    else:  # each product passes through a register on its way to a sum
        fitting = [x for x in shapes if x.mr * x.vectors + min(astuple(x)) + 2 <= unit.registers]
        apart = replace(costs, multiplies=costs.two_step_multiplies)
        chains, pace = ByteChains(VPMADDUBSW, VPMADDWD), partial(step_cycles, apart, unit.lanes)
        yield MicroKernel("int8", DType.u8, DType.s8, 4, _add_bytes, fitting, pace, chains=chains)
        # This serves Winograd's convolution, whose strips find each element's weights in L1.
        pace = partial(step_cycles, replace(apart, l2_bytes=4 * unit.lanes), unit.lanes)
        yield MicroKernel("int16", DType.s16, DType.s16, 2, VPMADDWD, fitting, pace)
    if unit.to_bf16 and "amx-bf16" not in features:  # beside AMX, it has half the rate of f32
        yield MicroKernel("bf16", DType.bf16, DType.bf16, 2, VDPBF16PS, shapes, cycles)
    yield replace(
        f32,
        name="paired",
        shapes=[x for x in shapes if (x.mr + 2) * x.vectors + 4 <= unit.registers],
        cycles=partial(_paired_step_cycles, costs),
        add_pair=ADD_PAIR,
    )
    yield f32


def _paired_step_cycles(costs: Costs, tile: TileShape) -> float:
    """Three steps take two additions and two multiplications."""
    operations, loads = tile.mr * tile.vectors * 4 / 3, tile.mr + tile.vectors
    bound = max(
        operations / costs.paired_operations,
        (operations + loads) / costs.paired_instructions,
        costs.multiply_latency - 1,
        1.6 * tile.vectors,
    )
    is_awkward = tile.mr > costs.address_registers or tile.vectors % 2
    return bound + 0.05 * (loads + 4) + 0.4 * is_awkward


def _vpdpbusd(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    return total.k.call(
        total.type, f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", total, left, right
    )


def _vpdpbusd_twin(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    for shift in range(0, 32, 8):
        total += (left >> shift & 0xFF) * (right << 24 - shift).binary("ashr", 24)
    return total


def _add_bytes(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    """The same as `vpdpbusd`, on bytes that are widened first."""
    for pick in range(2):
        total = VPMADDWD(
            total, narrow.widened(left, pick, False), narrow.widened(right, pick, True)
        )
    return total


def _multiply_then_add(multiply: str, add: str, total: IrValue, *operands: IrValue) -> IrValue:
    """In assembly, since LLVM would hoist the products until they spill the sums."""
    k, both = total.k, f"{{{total.type}, {total.type}}}"
    text, arguments = f"{multiply} $4, $3, $1; {add} $1, $0, $0", ", ".join(map(str, operands))
    call = f'call {both} asm sideeffect "{text}", "=v,=&v,0,v,v"({total}, {arguments})'
    return k.emit(total.type, f"extractvalue {k.emit(both, call)}, 0")


def _vpmaddwd_twin(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    for shift in (16, 0):
        total += (left << shift).binary("ashr", 16) * (right << shift).binary("ashr", 16)
    return total


def _vpmaddubsw_twin(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    low, high = (
        narrow.halves(narrow.widened(left, n, False))
        * narrow.halves(narrow.widened(right, n, True))
        for n in range(2)
    )
    return (narrow.halves(total) + total.k.intrinsic("sadd.sat", low, high)).bitcast(total.type)


def _vdpbf16ps(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    pairs = (x.bitcast("<32 x bfloat>") for x in (left, right))
    return total.k.call(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs)


def _vdpbf16ps_twin(total: IrValue, left: IrValue, right: IrValue) -> IrValue:
    words = [x.bitcast(total.k.integers) for x in (left, right)]
    for halves in ([x & -0x10000 for x in words], [x << 16 for x in words]):
        total = add_product(total, *(half.bitcast(total.type) for half in halves))
    return total


def _add_pair(total: IrValue, *operands: IrValue) -> IrValue:
    """In assembly, since LLVM would hoist the additions until they spill the sums."""
    k, three = total.k, f"{{{', '.join([total.type] * 3)}}}"
    text = "vaddps $4, $7, $1; vaddps $5, $6, $2; vfmadd231ps $1, $2, $0"
    arguments = ", ".join(map(str, (total, *operands)))
    call = f'call {three} asm sideeffect "{text}", "=v,=&v,=&v,0,v,v,v,v"({arguments})'
    return k.emit(total.type, f"extractvalue {k.emit(three, call)}, 0")


def _add_pair_twin(total: IrValue, a0: IrValue, a1: IrValue, b0: IrValue, b1: IrValue) -> IrValue:
    return fn.fma(a0 + b1, a1 + b0, total)


def _vcvtneps2bf16(x: IrValue) -> IrValue:
    rounded = x.k.call(x.like("bfloat"), "llvm.x86.avx512bf16.cvtneps2bf16.512", x)
    return rounded.bitcast(x.like("i16"))


def _vcvtne2ps2bf16(low: IrValue, high: IrValue) -> IrValue:
    rounded = low.k.call("<32 x bfloat>", "llvm.x86.avx512bf16.cvtne2ps2bf16.512", high, low)
    return rounded.bitcast(low.k.integers)


def _vcvtne2ps2bf16_twin(low: IrValue, high: IrValue) -> IrValue:
    return joined([nearest_bf16(low), nearest_bf16(high)]).bitcast(low.k.integers)


def _vpermps(picks: IrValue, first: IrValue, *second: IrValue) -> IrValue:
    if second:
        return picks.k.call(first.type, "llvm.x86.avx512.vpermi2var.ps.512", first, picks, *second)
    name = "avx512.permvar.sf.512" if picks.lanes == 16 else "avx2.permps"
    return picks.k.call(first.type, f"llvm.x86.{name}", first, picks)


def _with_all_lanes(name: str, x: IrValue, operand: IrValue) -> IrValue:
    every_lane, current_rounding = x.k.lift(-1, "i16"), x.k.lift(4, "i32")
    intrinsic = f"llvm.x86.avx512.mask.{name}.ps.512"
    return x.k.call(x.type, intrinsic, x, operand, x, every_lane, current_rounding)


def _vreduceps(x: IrValue) -> IrValue:
    """x - floor(x), rounded down, and 0 for an infinity."""
    return _with_all_lanes("reduce", x, x.k.lift(9, "i32"))


def _vreduceps_twin(x: IrValue) -> IrValue:
    """Rounding down makes the fraction of a whole number -0."""
    fraction = fn.at_most(-x.k.intrinsic("floor", x).binary("fsub", x), 1 - 2**-24)
    return x.k.select(fn.absolute(x) < math.inf, fraction, x.k.select(x.differs(x), x, 0.0))


def _vscalefps_twin(x: IrValue, power: IrValue) -> IrValue:
    whole = x.k.intrinsic("floor", fn.at_most(fn.at_least(power, -252.0), 252.0))
    scaled = fn.times_power_of_two(x, _vcvttps2dq_twin(whole))
    return x.k.select(power.differs(power), power, scaled)


def _vcvttps2dq(x: IrValue) -> IrValue:
    """Unlike LLVM's own conversion, it gives some number for a NaN."""
    return x.k.call(x.k.integers, "llvm.x86.avx.cvtt.ps2dq.256", x)


def _vcvttps2dq_twin(x: IrValue) -> IrValue:
    return x.k.select(fn.absolute(x) < 2.0**31, x, -(2.0**31)).cast("fptosi", "i32")


def _vcvtps2dq(x: IrValue) -> IrValue:
    k = x.k
    if x.lanes == 8:
        return k.call(k.integers, "llvm.x86.avx.cvt.ps2dq.256", x)
    rest = (
        k.lift(0, k.integers),
        k.lift(-1, "i16"),
        k.lift(4, "i32"),
    )  # all lanes, as rounding is set
    return k.call(k.integers, "llvm.x86.avx512.mask.cvtps2dq.512", x, *rest)


VPDPBUSD = Instruction(_vpdpbusd, _vpdpbusd_twin)
VPMADDWD = Instruction(partial(_multiply_then_add, "vpmaddwd", "vpaddd"), _vpmaddwd_twin)
VPMADDUBSW = Instruction(partial(_multiply_then_add, "vpmaddubsw", "vpaddw"), _vpmaddubsw_twin)
VDPBF16PS = Instruction(_vdpbf16ps, _vdpbf16ps_twin)
ADD_PAIR = Instruction(_add_pair, _add_pair_twin)
VCVTNEPS2BF16 = Instruction(_vcvtneps2bf16, nearest_bf16)
VCVTNE2PS2BF16 = Instruction(_vcvtne2ps2bf16, _vcvtne2ps2bf16_twin)
VPERMPS = Instruction(_vpermps, permuted_in_memory)
VREDUCEPS = Instruction(_vreduceps, _vreduceps_twin)
VSCALEFPS = Instruction(partial(_with_all_lanes, "scalef"), _vscalefps_twin)
VCVTPS2DQ = Instruction(_vcvtps2dq, lambda x: _vcvttps2dq_twin(x.k.intrinsic("roundeven", x)))
VCVTTPS2DQ = Instruction(_vcvttps2dq, _vcvttps2dq_twin)


def _scale_by_integers(x: IrValue, power: IrValue) -> IrValue:
    return fn.times_power_of_two(x, VCVTTPS2DQ(power))


def _power_and_fraction(x: IrValue) -> tuple[IrValue, IrValue]:
    """`vscalefps` takes the floor of the power itself."""
    return x, VREDUCEPS(x)


def _sfence(k: IrFunction) -> None:
    if k.unit.is_emulated:
        k.do("fence seq_cst")
    else:
        k.call("void", "llvm.x86.sse.sfence")


def _pause(k: IrFunction) -> None:
    if not k.unit.is_emulated:
        k.call("void", "llvm.x86.sse2.pause")


_AVX2_UNIT = VectorUnit(
    lanes=8,
    registers=16,
    attributes='"min-legal-vector-width"="256"',
    split_power=fn.split_power,
    scale=_scale_by_integers,
    decay=fn.decay,
    nearest_int=VCVTPS2DQ,
    permute=VPERMPS,
    permute_sources=1,
    load_tail=load_narrow_by_lanes,
    store_tail=store_narrow_by_lanes,
    store_fence=_sfence,
    spin_pause=_pause,
    tick_rate=lambda k: k.lift(3000),
)


def _avx512_unit(features: Collection[str]) -> VectorUnit:
    has_bf16 = "avx512bf16" in features
    return replace(
        _AVX2_UNIT,
        lanes=16,
        registers=32,
        attributes='"min-legal-vector-width"="512"',
        split_power=_power_and_fraction,
        scale=VSCALEFPS,
        decay=lambda x: fn.exp2(x * fn.LOG2_E),
        permute_sources=2,
        load_tail=masked_load,
        store_tail=masked_store,
        has_fast_masks=True,
        to_bf16=VCVTNEPS2BF16 if has_bf16 else None,
        pair_to_bf16=VCVTNE2PS2BF16 if has_bf16 else None,
    )
