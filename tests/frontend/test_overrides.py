from dataclasses import replace

import pytest
from command import small_layer

from jaxgraph import Builder, GraphError, load
from jaxgraph.driver.benchdnn.knobs import KNOBS
from jaxgraph.frontend.overrides import Overrides, apply

GRAPH_KNOBS = {knob.name: knob for knob in KNOBS if "graph" in knob.drivers}
CONV = "pattern/f32/conv_post_ops_fusion"


def changed(graph, line, notes=None):
    pairs = (word.removeprefix("--").split("=") for word in line.split())
    fields = {GRAPH_KNOBS[name].field: GRAPH_KNOBS[name].parse(text) for name, text in pairs}
    graph = load(graph) if isinstance(graph, str) else graph
    return apply(graph, Overrides(**fields), [] if notes is None else notes)


@pytest.mark.parametrize(
    ("spec", "shape", "strides"),
    [
        ("2x3x4x5", (2, 3, 4, 5), (60, 20, 5, 1)),
        ("2x3x4x5*acdb", (2, 3, 4, 5), (60, 1, 15, 3)),
        ("2x3*8x1", (2, 3), (8, 1)),
        ("dcba", (2, 64, 28, 28), (1, 2, 128, 3584)),
        ("*dcba", (2, 64, 28, 28), (1, 2, 128, 3584)),
        ("-", (), ()),
        ("0", (0,), (1,)),
    ],
)
def test_shape_specs(spec, shape, strides):
    graph = changed("op/f32/add", f"--in-shapes=0:{spec}+1:-")
    assert (graph.inputs[0].shape, graph.inputs[0].strides) == (shape, strides)
    assert graph.outputs[0].shape == shape


def test_results_inherit_the_first_inputs_order_unless_it_has_gaps_or_they_are_named():
    assert changed(CONV, "--in-shapes=0:acdb").outputs[0].order == (0, 2, 3, 1)
    assert changed(CONV, "--in-shapes=0:acdb+7:bacd").outputs[0].order == (1, 0, 2, 3)
    assert changed("op/f32/add", "--in-shapes=0:2x3*1x4+1:-").outputs[0].strides == (3, 1)


def test_rank_and_attributes_change_together():
    attrs = "0:strides:1x2x2*pads_begin:0x0x0*pads_end:0x0x0*dilations:1x1x1*groups:+2"
    graph = changed(CONV, f"--in-shapes=0:1x4x3x8x8+1:6x2x2x2x2 --op-attrs={attrs}")
    assert graph.outputs[0].shape == (1, 6, 2, 4, 4)


def test_mb_follows_the_batch_and_beats_in_shapes():
    b = Builder()
    q, k = b.input("q", [2, 4, 8]), b.input("k", [2, 8, 4])
    mask, per_sample, w = b.input("m", [1, 4, 4]), b.input("s", [2, 1, 1]), b.input("w", [4, 3])
    (q @ k + mask - per_sample) @ w
    graph = changed(b.build(), "--mb=5 --in-shapes=0:9x4x8")
    assert [t.shape[0] for t in graph.inputs] == [5, 5, 1, 5, 4]


@pytest.mark.parametrize("batch", [1, 2])
def test_mb_finds_token_ids_and_their_masks(batch):
    b = Builder()
    ids, mask = b.input("ids", [batch, 6], "s32"), b.input("mask", [batch, 6])
    table, positions = b.input("table", [20, 8]), b.input("positions", [1, 6, 8])
    rows = b.op("Gather", table, ids, axis=0).reshape(batch, 6, 2, 4).reshape(batch, 6, 8)
    (rows + positions) * mask.reshape(batch, 6, 1)
    graph = changed(b.build(), "--mb=5")
    assert [t.shape[0] for t in graph.inputs] == [5, 5, 20, 1]
    assert graph.outputs[0].shape == (5, 6, 8)


def test_one_type_for_all_spares_parameters_and_conditions():
    b = Builder()
    x, gamma, beta = b.input("x", [2, 8]), b.input("g", [8]), b.input("b", [8])
    y = b.op("LayerNorm", x, gamma, beta, keep_stats=False)
    b.op("Select", y >= x, y, x)
    types = [t.dtype for t in changed(b.build(), "--dt=bf16").tensors.values()]
    assert types == ["bf16", "f32", "f32", "bf16", "boolean", "bf16"]


def test_types_by_id_roles_and_fpmath():
    line = "--dt=0:f16+5:bf16 --tensor-property=1:variable --attr-fpmath=tf32:true"
    graph = changed(small_layer(), line)
    assert [t.dtype for t in graph.tensors.values()] == ["f16", *["f32"] * 4, "bf16"]
    assert graph.ops[0].inputs[1].role == "variable"
    assert (graph.fpmath.mode, graph.fpmath.apply_to_int) == ("tf32", True)


def test_kinds_swap_and_take_new_attributes():
    graph = changed(small_layer(), "--op-kind=1:Divide+2:Elu --op-attrs=2:alpha:1e+1")
    assert [op.kind for op in graph.ops] == ["MatMul", "Divide", "Elu"]
    assert graph.ops[2].attrs == {"alpha": 10}


def test_deleted_ops_forward_their_input():
    graph = changed(small_layer(), "--op-kind=1:undef+2:undef")
    assert [op.kind for op in graph.ops] == ["MatMul"]
    assert ([t.id for t in graph.inputs], [t.id for t in graph.outputs]) == ([0, 1], [3])


def test_scales_fit_their_axis_and_keep_their_values():
    b = Builder()
    b.op(
        "Dequantize", b.input("q", [1, 2], "u8"), qtype="per_channel", scales=[0.375, 3], zps=[1, 2]
    )
    attrs = changed(b.build(), "--in-shapes=0:1x3").ops[0].attrs
    assert (attrs["scales"], attrs["zps"]) == ((0.375, 3, 0.375), (1, 2, 0))


def test_groups_and_scales_stay_in_step():
    b = Builder()
    q, scales = b.input("q", [64, 8], "u4"), b.input("s", [2, 8])
    b.op("DynamicDequantize", q, scales, qtype="per_group", group_shape=[32, 1])
    assert changed(b.build(), "--op-attrs=0:group_shape:16x1").inputs[1].shape == (4, 8)
    assert changed(b.build(), "--in-shapes=1:8x8").ops[0].attrs["group_shape"] == (8, 1)
    with pytest.raises(GraphError, match="does not divide"):
        changed(b.build(), "--in-shapes=1:3x8")


def test_a_stale_id_beside_a_good_one_is_noted():
    notes = []
    assert changed(small_layer(), "--in-shapes=0:2x8+9:1", notes).outputs[0].shape == (2, 16)
    assert "no tensor 9" in notes[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--in-shapes=9:1", "no tensor 9"),
        ("--in-shapes=3:4x16", "is internal"),
        ("--in-shapes=5:1x1", "but its op makes"),
        ("--in-shapes=0:*abc", "has 3 entries"),
        ("--dt=9:f16", "no tensor 9"),
        ("--tensor-property=9:constant", "no tensor 9"),
        ("--op-attrs=9:axis:1", "no op 9"),
        ("--op-attrs=0:transposeb:1", "did you mean transpose_b"),
        ("--op-attrs=0:transpose_b:maybe", "must be 0 or 1"),
        ("--op-kind=1:ReLU", "cannot make it ReLU"),
        ("--op-kind=0:undef", "cannot delete"),
    ],
)
def test_refusals_name_the_file_and_the_cause(line, cause):
    with pytest.raises(GraphError, match=rf"(?s)^layer.json: .*{cause}"):
        changed(replace(small_layer(), source="layer.json"), line)


def test_a_quantized_graph_has_no_single_type():
    with pytest.raises(GraphError, match="converts between types"):
        changed("layers/linear_int8", "--dt=f16")
