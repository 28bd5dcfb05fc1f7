import os
import pickle
import subprocess
import sys

import jax.numpy as jnp
import pytest
from explained import two_layers

from jaxgraph import Builder, Pat, explain, implementation, load, rewrite
from jaxgraph.driver.explain import reading as reasons
from jaxgraph.kernels.cpu.target.host import host
from jaxgraph.ops import total_flops

generated = pytest.mark.skipif(host() is None, reason="no kernels are generated for this CPU")


@generated
def test_kernels_hold_the_users_ops_and_the_tensor_between_them():
    fusion = explain(two_layers()).fusion
    first, second = fusion.kernels
    assert (first.op_ids, second.op_ids) == ((0, 1, 2), (3, 4))
    assert first.impl.endswith("_matmul")
    assert first.bytes_read == 4 * (32 * 64 + 64 * 128 + 128)
    assert first.bytes_written == fusion.temp_bytes == 4 * 32 * 128
    assert first.flops == 2 * 32 * 64 * 128 + 2 * 32 * 128
    assert [(b.tensor_id, b.writer, b.readers) for b in fusion.buffers] == [(6, 0, (1,))]
    assert [tensor.id for tensor in fusion.fused_edges()] == [4, 5, 7]
    assert not (fusion.removed or fusion.recomputed or fusion.transfers)
    assert pickle.loads(pickle.dumps(fusion)) == fusion


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_cut_parts_two_partitions_and_its_tensor_goes_through_memory(kernels):
    fusion = explain(two_layers(), cuts=[5], kernels=kernels).fusion
    assert [part.op_ids for part in fusion.partitions] == [(0, 1), (2, 3, 4)]
    (buffer,) = [buffer for buffer in fusion.buffers if buffer.tensor_id == 5]
    assert [fusion.kernels[n].partition for n in (buffer.writer, *buffer.readers)] == [0, 1]
    assert fusion.handover_bytes == 4 * 32 * 128
    assert 5 not in [tensor.id for tensor in fusion.fused_edges()]


def test_operations_are_counted_once_however_xla_splits_an_op():
    graph = load("layers/attention")
    fusion = explain(graph, kernels="xla").fusion
    assert len(fusion.homes[3]) > 1  # the softmax
    assert sum(kernel.flops for kernel in fusion.kernels) == pytest.approx(total_flops(graph.ops))
    assert any(buffer.tensor_id is None and buffer.op_ids == (3,) for buffer in fusion.buffers)


def test_convolutions_keep_their_ids_where_xla_drops_them():
    b = Builder()
    window = {"strides": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1], "dilations": [1, 1]}
    attrs = {"data_format": "NCX", "weights_format": "OIX", **window}
    x, shared, own = b.input("x", [1, 8, 9, 9]), *(b.input(n, [8, 8, 3, 3]) for n in "uv")
    twice = b.op("Convolution", b.op("Convolution", x, shared, **attrs), shared, **attrs)
    b.op("Convolution", x, own, **attrs) + twice
    fusion = explain(b.build(), kernels="xla").fusion
    heavy = {k.op_ids: k.number for k in fusion.kernels if k.flops > fusion.graph.outputs[0].size}
    assert heavy.keys() == {(0,), (1,), (2,)}
    assert heavy[0,] < heavy[1,]
    assert not fusion.removed


def test_every_link_of_a_split_reduction_belongs_to_its_op():
    b = Builder()
    b.op("ReduceProd", b.input("x", [4, 5000]), axes=[1])
    assert {kernel.op_ids for kernel in explain(b.build(), kernels="xla").fusion.kernels} == {(0,)}


def test_a_users_rules_show_by_name():
    @implementation(Pat("Tanh", "x"))
    def my_tanh(x):
        return jnp.tanh(x)

    @rewrite(Pat("ReLU", "x"))
    def relu_as_clamp(builder, x):
        return builder.op("Clamp", abs(x) + x, min=0.0, max=9.0)

    found = explain(two_layers(), extensions=[my_tanh, relu_as_clamp], ablate=True, max_ms=1)
    assert "for my_tanh" in found.fusion.homes[4][-1].label
    assert [(x.op.kind, x.passes) for x in found.fusion.rewritten] == [("ReLU", ("relu_as_clamp",))]
    assert {each.tensor.id for each in found.ablations} <= {4, 5, 6, 7}


def test_removed_ops_say_why():
    b = Builder()
    x, c = b.input("x", [4, 8]), b.constant("c", [32])
    b.op("Exp", x.reshape(32) @ abs(c).reshape(32, 1))
    removed = explain(b.build(), kernels="xla").fusion.removed
    assert (removed[1], removed[2]) == (reasons.FOLDED, reasons.FOLDED)

    b = Builder()
    b.op("Exp", b.input("x", [4, 8]).transpose(0, 1))
    assert explain(b.build(), kernels="xla").fusion.removed == {0: reasons.VANISHED}


def test_a_transpose_is_its_ops_work_but_a_change_of_layout_is_a_copy():
    b = Builder()
    b.input("x", [16, 32]).transpose(1, 0)
    (kernel,) = explain(b.build(), kernels="xla").fusion.kernels
    assert (kernel.op_ids, kernel.is_copy) == ((0,), False)

    b = Builder()
    b.reorder(b.input("x", [16, 32]), (1, 0))
    (kernel,) = explain(b.build(), kernels="xla").fusion.kernels
    assert kernel.is_copy


@generated
def test_a_declined_op_comes_with_the_reason():
    b = Builder()
    b.input("x", [2, 2]) @ b.constant("w", [2, 2])
    assert "op 0 MatMul: it is too small to repay a kernel" in str(explain(b.build()))


def test_transfers_between_devices_show_in_every_view():
    script = """
import jaxgraph, explained
found = jaxgraph.explain(explained.two_layers(), place={3: "cpu:1", 4: "cpu:1"}, kernels="xla")
assert [move.tensor.id for move in found.fusion.transfers] == [6]
assert "transfer from cpu:0 to cpu:1: tensor 6" in str(found)
assert "transfer from cpu:0 to cpu:1: tensor 6" in found.to_html()
assert '2 -> 3 [label=< [32,128] transfer cpu:0 to cpu:1 > color="red"' in found.to_dot()
"""
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
