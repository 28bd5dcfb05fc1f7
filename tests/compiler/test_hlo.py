import numpy as np
from command import small_layer
from layer import assert_close, noise, xla_compiles

from jaxgraph import Builder, compile
from jaxgraph.compiler import hlo

MODULE = """HloModule m, is_scheduled=true

%fused (p: f32[4,8]) -> bf16[4,8] {
  %p = f32[4,8]{1,0} parameter(0)
  %e = f32[4,8]{1,0} exponential(%p), metadata={op_name="jit(f)/ops_7.xla/exp"}
  ROOT %c = bf16[4,8]{1,0} convert(%e), metadata={op_name="jit(f)/ops_9.xla/convert"}
}

ENTRY %main (x: s4[3], y: f32[32]) -> (bf16[4,8], pred[]) {
  %x = s4[3]{0:E(4)} parameter(0)
  %y = f32[32]{0} parameter(1)
  %call = (f32[32]{0}, /*index=1*/pred[]) custom-call(%x, %y, %y), custom_call_target="jaxgraph", \
metadata={op_name="jit(f)/ops_3_4.jit_avx2_matmul/ffi_call"}
  %first = f32[32]{0} get-tuple-element(%call), index=0
  %view = f32[4,8]{1,0} bitcast(%first)
  %fusion.1 = bf16[4,8]{1,0} fusion(%view), kind=kLoop, calls=%fused
  %copy = bf16[4,8]{0,1} copy(%fusion.1)
  ROOT %out = (bf16[4,8]{0,1}) tuple(%copy)
}
"""


def test_launches_with_their_ops_and_bytes():
    assert hlo.read_kernels(MODULE) == (
        hlo.Kernel("call", "custom-call", "jit_avx2_matmul", (3, 4), 130, 129),
        hlo.Kernel("fusion.1", "fusion", "xla", (7, 9), 128, 64),
        hlo.Kernel("copy", "copy", "xla", (), 64, 64),
    )


def test_xla_fuses_an_elementwise_chain_into_one_launch():
    b = Builder()
    b.op("Tanh", abs(b.input("x", [64])))
    (partition,) = compile(b.build(), kernels="xla").executable().partitions
    assert [(kernel.impl, kernel.op_ids) for kernel in partition.kernels()] == [("xla", (0, 1))]


def test_every_step_that_has_a_kernel_of_its_own_shows_under_its_name():
    (partition,) = compile(small_layer()).executable().partitions
    launched = {kernel.impl for kernel in partition.kernels()}
    assert launched | {"xla"} == {step.impl for step in partition.steps} | {"xla"}
    assert {i for kernel in partition.kernels() for i in kernel.op_ids} == {0, 1, 2}


def test_repeated_layers_compile_once_and_keep_their_own_op_ids():
    b = Builder()
    y, x = b.input("x", [5]), noise(5)
    for alpha in (0.5, 0.25, 0.5, 0.5):
        y = b.op("LeakyReLU", y, alpha=alpha)
    program = compile(b.build(), policy="debug")
    with xla_compiles() as compiles:
        partitions = program.executable().partitions
        assert [each.kernels()[0].op_ids for each in partitions] == [(0,), (1,), (2,), (3,)]
    assert len(compiles) == 2
    assert_close(program({0: x})[y.id], np.where(x > 0, x, x / 32))


def test_equal_code_for_other_ops_has_another_name_in_jaxs_own_cache():
    b = Builder()
    abs(abs(b.input("x", [5])))
    partitions = compile(b.build(), policy="debug").executable().partitions
    assert len({each.traced().lower().as_text() for each in partitions}) == 2
