"""The vector maths, over the whole range of f32."""

import numpy as np
import pytest
from kernel_harness import compiled, needs_kernels, planning_for

from jaxgraph import reference
from jaxgraph.frontend import Builder

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 88.7, 88.8, -87.0, -200.0, 3e38, -3e38, 65520.0]


def wide_range():
    rng = np.random.default_rng(0)
    spread = rng.choice([-1, 1], 1 << 15) * np.exp(rng.uniform(-80, 80, 1 << 15))
    near_roots = [*(np.pi / 2 * rng.integers(1, 1 << 17, 1 << 12)), 16367173 * 2.0**72]
    return np.concatenate([SPECIAL, near_roots, spread, rng.normal(0, 4, 1 << 15)]).astype(
        np.float32
    )


def run(cpu, kind, **attrs):
    b, x = Builder(), wide_range()
    source = b.input("x", x.shape)
    graph = b.build(y := b.op(kind, source, **attrs))
    with planning_for(cpu):
        program = compiled(graph, {})
        assert program.executable().plan.steps[0].impl.endswith("_eltwise")
        got = np.asarray(program({source.id: x})[y.id])
    with np.errstate(all="ignore"):
        wanted = reference.run(graph, {source.id: x})[y.id].astype(y.dtype.numpy)
    return got.astype("f8"), wanted.astype("f8")


@needs_kernels
@pytest.mark.parametrize("cpu", ["zen5", "zen3", "zen5 emulated"])
@pytest.mark.parametrize(
    "kind", ["Exp", "Log", "Tanh", "Sigmoid", "SoftPlus", "Sqrt", "Round", "Elu", "Sin", "Cos"]
)
def test_functions_are_right_to_a_few_units_in_the_last_place(kind, cpu):
    got, wanted = run(cpu, kind, **({"alpha": 1.0} if kind == "Elu" else {}))
    np.testing.assert_allclose(got, wanted, rtol=4e-7, atol=1.2e-38)


@needs_kernels
@pytest.mark.parametrize("cpu", ["zen5", "zen3"])
@pytest.mark.parametrize(("kind", "scale"), [("Erfc", 1), ("GELU", -(0.5**0.5))])
def test_gaussian_tails_are_as_precise_as_their_operand_allows(kind, scale, cpu):
    got, wanted = run(cpu, kind)
    sensitivity = 1 + 2 * np.clip(np.nan_to_num(wide_range() * scale), 0, 10) ** 2
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~finite], wanted[~finite])
    allowed = (4e-7 * sensitivity * np.abs(wanted) + 2e-37)[finite]
    assert (np.abs(got[finite] - wanted[finite]) <= allowed).all()


@needs_kernels
@pytest.mark.parametrize("cpu", ["zen5", "zen3", "zen5 emulated"])
@pytest.mark.parametrize("dtype", ["bf16", "f16", "f8_e4m3", "f8_e5m2", "s8", "u8"])
def test_narrowing_is_exact(dtype, cpu):
    cast = dtype in ("bf16", "f16")
    got, wanted = (
        run(cpu, "TypeCast", dtype=dtype)
        if cast
        else run(cpu, "Quantize", dtype=dtype, scales=[0.5])
    )
    np.testing.assert_array_equal(got, wanted)
