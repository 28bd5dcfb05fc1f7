import itertools
import random

import numpy as np
import pytest

from jaxgraph import compile, reference
from jaxgraph.compiler import Bound
from jaxgraph.driver.bench.runner import run_case
from jaxgraph.driver.benchdnn.commandline import CommandLine
from jaxgraph.driver.benchdnn.conv.descriptor import Descriptor, SpatialAxis, parse_descriptor
from jaxgraph.graph import GraphError, serialize
from jaxgraph.ops import total_flops


def one(line):
    (case,) = CommandLine({"mode": "C"}).read(line.split()).cases
    return case


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("ic3ih224oc64kh7sh2ph3", "ic3ih224oc64oh112kh7sh2ph3"),
        ('mb2_g1oc4ic4_iw8ow4kw3sw2_n"a:b"', 'g1ic4iw8oc4ow4kw3sw2pw0n"a:b"'),
        ("mb1ic2id5oc2od5kd3dd1", "mb1ic2id5oc2od5kd3pd2dd1"),
        ("ic2ih5iw7oc2kh3kw1sw2", "ic2ih5iw7oc2oh3ow4kh3kw1sh1sw2ph0pw0"),
    ],
)
def test_descriptors_print_as_in_benchdnn(text, printed):
    assert parse_descriptor(text).text() == printed


def test_canonical_omits_nothing_and_deconv_grows():
    descriptor = parse_descriptor("ic2ih4oc3kh3sh2ph1", deconv=True)
    assert descriptor.text(canonical=True) == "g1mb2ic2ih4iw4oc3oh7ow7kh3kw3sh2sw2ph1pw1dh0dw0"


def test_printed_descriptors_read_back():
    rng = random.Random(0)
    for _ in range(200):
        choices = [
            SpatialAxis(*(rng.randint(low, 3) for low in (1, 1, 1, 1, 0, 0))) for _ in range(2)
        ]
        axes = tuple(rng.choices(choices, k=rng.randint(1, 3)))
        descriptor = Descriptor(rng.randint(1, 3), 4, 6, axes, g=2, name="x")
        assert parse_descriptor(descriptor.text(rng.random() < 0.5)) == descriptor


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ih5oc2kh1", "lacks ic"),
        ("ic2ih5oc2", "needs ih and kh"),
        ("g3ic2ih5oc2kh1", "does not divide"),
        ("ic2id5ih5oc2kd1kh1", "fit no rank"),
        ("ic2ih5oc2kh9", "comes to -3"),
        ("ic2ih5oc2kh1zz", "from 'zz' on"),
    ],
)
def test_bad_descriptors(text, cause):
    with pytest.raises(GraphError, match=cause):
        parse_descriptor(text)


@pytest.mark.parametrize("driver", ["conv", "deconv"])
@pytest.mark.parametrize("direction", ["FWD_D", "BWD_D", "BWD_W"])
def test_operations_count_only_taps_inside_the_input(driver, direction):
    case = one(f"--{driver} --dir={direction} g2mb3ic4iw7oc6ow5kw3sw2pw3dw1")
    large, small = (7, 5) if driver == "conv" else (5, 7)
    taps = sum(0 <= 2 * o + 2 * k - 3 < large for o, k in itertools.product(range(small), range(3)))
    assert total_flops(case.graph([]).ops) == 2 * 3 * 6 * 4 // 2 * taps


@pytest.mark.parametrize(
    "line",
    [
        "--conv g2ic8ih9oc12kh3sh2ph1",
        "--conv --dir=BWD_D --dt=bf16 ic8iw12oc8ow3kw3sw2pw0",
        "--conv --dir=BWD_WB --stag=abx --wtag=dhwio ic4id5oc4kd2dd1",
        "--conv --cfg=u8s8u8s32 --attr-zero-points=src:common:1 ic16ih6oc8kh3ph1",
        "--deconv ic8ih5oc4oh10kh3sh2ph1",
        "--deconv --dir=BWD_D g2ic8iw5oc4ow20kw3sw2pw1",
        "--deconv --dir=BWD_WB ic8iw5oc4kw3",
    ],
)
def test_direct_results_are_exact(line):
    result = run_case(one(line))
    assert (result.status, result.error) == ("PASSED", 0), result.message


def test_a_last_bit_fails_a_direct_convolution(monkeypatch):
    outputs = Bound.outputs

    def one_step_off(bound):
        return {i: np.nextafter(y, np.inf) for i, y in outputs(bound).items()}

    monkeypatch.setattr(Bound, "outputs", one_step_off)
    assert run_case(one("--conv --kernels=xla ic8iw8oc8kw3")).status == "FAILED"


def pointwise(options):
    """The inputs by name, the plain sums with bias, and the graph's result."""
    case = one(f"--conv {options} mb1ic8iw32oc5kw1")
    graph, (inputs, _) = case.graph([]), case.problem.inputs(0)
    named = {t.name: inputs[t.id].astype(np.float64) for t in graph.inputs}
    (result,) = reference.run(graph, inputs).values()
    return named, named["wei"][..., 0] @ named["src"], named["bias"][:, None], result


def test_old_attributes_multiply_then_round_down():
    attr = "--attr=irmode=down;oscale=common:0.25;post_ops='sum:0.5;relu'"
    named, sums, bias, result = pointwise(f"--cfg=u8s8s32s32 {attr}")
    expected = np.maximum((sums + bias) * 0.25 + 0.5 * named["sum"], 0)
    assert (expected % 1 > 0.5).any()
    np.testing.assert_array_equal(result, np.floor(expected))


def test_current_attributes_scale_operands_and_divide_the_result():
    scales = "--attr-scales=src:common:0.5+wei:common:0.25+dst:common:2"
    post_ops = "--attr-post-ops=relu:0.5+add:f32:per_oc+linear:2:1"
    named, sums, bias, result = pointwise(f"--dt=u8:s8:s8 {scales} {post_ops}")
    y = sums / 8 + bias
    expected = (2 * (np.where(y > 0, y, y / 2) + named["add"]) + 1) / 2
    np.testing.assert_array_equal(result, np.rint(expected).clip(-128, 127))


@pytest.mark.parametrize("name", ["ge", "gt", "le", "lt", "eq", "ne"])
def test_comparing_post_ops(name):
    named, sums, bias, result = pointwise(f"--dt=s8:s8:f32 --attr-post-ops={name}:s8:per_tensor")
    y, other = sums + bias, named[name]
    assert (y == other).any()
    np.testing.assert_array_equal(result, getattr(y, f"__{name}__")(other))


@pytest.mark.parametrize(("types", "limit"), [("bf16", 256), ("u8:s8:s8", 127)])
def test_long_sums_are_thinned_to_fit_the_result(types, limit):
    case = one(f"--conv --dt={types} mb1ic4096iw16oc16kw3")
    graph = case.graph([])
    (result,) = compile(graph, kernels="xla")(case.problem.inputs(0)[0]).values()
    magnitudes = np.abs(np.asarray(result, np.float32))
    assert (magnitudes < limit).mean() > 0.95 and (magnitudes > 0).mean() > 0.9


def test_tags_set_the_memory_order():
    graph = one("--conv --stag=nchw --wtag=ghwio --dtag=axb g2ic4ih5oc4kh3").graph([])
    orders = [t.order for t in (*graph.inputs[:2], *graph.outputs)]
    assert orders == [(0, 1, 2, 3), (2, 3, 1, 0), (0, 2, 3, 1)]


def test_s16_is_refused_by_name():
    result = run_case(one("--conv --cfg=s16s16s32s32 ic2iw3oc2kw1"))
    assert result.status == "UNIMPLEMENTED" and result.failed and "s16" in result.message
    assert not run_case(one("--allow-unimpl=true --conv --cfg=s32s16s16s32 ic2iw3oc2kw1")).failed


def document(line):
    return serialize.to_dict(one(line).graph([]))


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ("--attr-scales=src0:common:2", "--attr-scales=src:common:2"),
        ("--attr-scales=dst:host_scalar:2", "--attr-scales=dst:common:2"),
        ("--attr-scales=wei:0:2:f16", "--attr-scales=wei:common:2"),
        ("--attr-scales=wei:common:0.3:bf16", "--attr-scales=wei:common:0.30078125"),
        ("--attr-scales=wei:common:1e+0", "--attr-scales=wei:common:1"),
        ("--attr-scales=wei:1+dst:2", "--attr-scales=wei:per_oc:bf16+dst:per_oc:e8m0"),
        ("--attr-zero-points=src0:host_scalar:2", "--attr-zero-points=src:common:2:s8"),
        ("--attr-zero-points=src:2:u8", "--attr-zero-points=src:per_dim_1"),
        ("--attr-post-ops=clip:0:1e+06+relu", "--attr-post-ops=clip:0:1000000+relu"),
        ("--attr-rounding-mode=dst:environment --attr-dropout=0", ""),
        ("--strides=12x3x1:1x4x16:", "--stag=abx --wtag=cba"),
    ],
)
def test_spellings_of_one_problem_make_one_graph(spelling, plain):
    line = "--conv --dt=u8:s8:u8 {} ic4iw3oc4kw2"
    assert document(line.format(spelling)) == document(line.format(plain))


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--attr-rounding-mode=dst:stochastic:7", "UNIMPLEMENTED"),
        ("--attr-dropout=0.5:1:axb", "UNIMPLEMENTED"),
        ("--attr-precomputed-reductions=src:per_tensor:s32:1x2", "UNIMPLEMENTED"),
        ("--attr-scales=attr_post_op_dw_wei:per_oc", "UNIMPLEMENTED"),
        ("--attr-scales=wei:per_ocic:f32:2x1", "UNIMPLEMENTED"),
        ("--attr-scales=src:per_tensor", "UNIMPLEMENTED"),
        ("--attr-rounding-mode=dst:up", "UNTESTED_FAILED"),
        ("--attr-dropout=2", "UNTESTED_FAILED"),
        ("--attr-precomputed-reductions=dst:per_tensor", "UNTESTED_FAILED"),
        ("--attr-scales=wei:common:1e9:f16", "UNTESTED_FAILED"),
        ("--attr-zero-points=src:common:0.5", "UNTESTED_FAILED"),
        ("--attr-zero-points=src:common:-1:u8", "UNTESTED_FAILED"),
        ("--strides=12x2x1::", "UNTESTED_FAILED"),
        ("--strides=12x3x1:: --stag=axb", "UNTESTED_FAILED"),
    ],
)
def test_an_absent_feature_is_told_from_a_mistake(options, status):
    assert run_case(one(f"--conv --dt=u8:s8:u8 {options} ic4iw3oc4kw2")).status == status


@pytest.mark.parametrize("driver", ["conv", "deconv"])
@pytest.mark.parametrize("types", ["u8:s8:f32", "f32"])
@pytest.mark.parametrize(
    ("policy", "factors"),
    [("per_oc", [1, 0.5, 2, 1]), ("1", [1, 1, 0.5, 0.5]), ("2", [1, 0.5, 1, 0.5])],
)
def test_grouped_weights_scale_each_channels_sum_and_not_its_bias(driver, types, policy, factors):
    case = one(f"--{driver} --dt={types} --attr-scales=wei:{policy} g2mb1ic8iw32oc4kw1")
    graph, (inputs, _) = case.graph([]), case.problem.inputs(0)
    src, wei, bias = (inputs[tensor.id] for tensor in graph.inputs[:3])
    wei = wei.reshape(2, 2, 4) if driver == "conv" else wei.reshape(2, 4, 2).mT
    sums = (wei.astype(float) @ src.reshape(2, 4, 32)).reshape(4, 32)
    (result,) = reference.run(graph, inputs).values()
    np.testing.assert_array_equal(result[0], sums * np.c_[factors] + bias[:, None])


def test_select_keeps_the_result_where_its_condition_is_not_zero():
    named, sums, bias, result = pointwise("--attr-post-ops=select:f32.per_oc")
    assert (named["condition"] == 0).any()
    expected = np.where(named["condition"] != 0, sums + bias, named["select"])
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("options", "bias_type", "warns"),
    [
        ("--dir=FWD_B", "f32", False),
        ("--dir=FWD_B --bia-dt=bf16", "f32", True),
        ("--dir=BWD_WB --bia-dt=bf16", "f32", True),
        ("--dir=FWD_I --bia-dt=bf16", "bf16", False),
        ("--dir=BWD_W --bia-dt=bf16", "bf16", False),
    ],
)
def test_a_direction_with_a_bias_makes_it_f32(options, bias_type, warns):
    notes = []
    graph = one(f"--conv --dt=bf16 {options} ic4iw3oc4kw2").graph(notes)
    (bias,) = (t for t in (*graph.inputs, *graph.outputs) if t.rank == 1)
    assert (bias.dtype, bool(notes)) == (bias_type, warns)


@pytest.mark.parametrize("driver", ["conv", "deconv"])
def test_buffers_are_read_in_onednns_layouts(tmp_path, driver):
    rng = np.random.default_rng(0)
    src, wei, addend = (rng.random(shape, np.float32) for shape in [(5, 6), (3, 2, 2), (4, 1)])
    for argument, array in {1: src, 33: wei, 65538: addend, 41: addend}.items():
        array.tofile(tmp_path / f"x[1].{argument}.bin")
    options = "--dir=FWD_D --stag=axb --wtag=wigo --attr-post-ops=relu+add:f32:per_oc"
    line = f"--buffer-prefix={tmp_path}/x[1] --{driver} {options} g2mb1ic6iw5oc4kw1"
    case, notes = one(line), []
    inputs, exact = case.problem.inputs(0)
    (result,) = reference.run(case.graph(notes), inputs).values()
    expected = np.einsum("wgi,igo->gow", src.reshape(5, 2, 3), wei).reshape(4, 5) + addend
    np.testing.assert_allclose(result[0], expected, rtol=1e-6)
    assert not exact and "41.bin is not read" in notes[0]
    assert run_case(case).status == "PASSED"
    assert "it has 120 bytes" in run_case(one(line.replace("iw5", "iw6"))).message
    with pytest.raises(GraphError, match="no file is named"):
        one(line.replace("x[1]", "y"))
