"""A kernel that never stores its zeros must not pass."""

import pytest
from kernel_harness import _run_guarded, compiled, needs_kernels

from jaxgraph.driver.bench.runner import bench
from jaxgraph.driver.check import check
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.frontend import Builder
from jaxgraph.kernels.cpu.conv import match

pytestmark = needs_kernels


def strided_gradient(dtype="f32", pooled=False):
    """Three of its four phases are all zeros."""
    b = Builder(dtype)
    gradient, w = b.input("dy", [2, 14, 14, 64]), b.constant("w", [1, 1, 48, 64])
    dx = b.op("ConvolutionBackwardData", gradient, w, strides=[2, 2], dst_shape=[2, 28, 28, 48])
    if pooled:
        b.op("AvgPool", dx, kernel=[2, 2], strides=[2, 2], exclude_pad=False)
    return b.build()


@pytest.fixture
def zeros_are_skipped(monkeypatch):
    monkeypatch.setattr(match, "write_without_sums", lambda *_: None)


def test_the_right_kernel_passes():
    assert check(strided_gradient()).status == "PASSED"


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_check_fails(zeros_are_skipped, dtype):
    result = check(strided_gradient(dtype), diagnose=False)
    assert (result.status, result.errors) == ("FAILED", result.total * 3 // 4)


def test_check_fails_if_only_the_next_kernel_reads_them(zeros_are_skipped):
    result = check(strided_gradient(pooled=True), diagnose=False)
    assert (result.status, result.errors) == ("FAILED", result.total)


def test_bench_fails(zeros_are_skipped):
    result = bench(strided_gradient(), runs=1)
    assert (result.status, result.reason) == ("FAILED", "")


def test_the_kernel_harness_fails(zeros_are_skipped):
    inputs = sample_inputs(graph := strided_gradient())
    with pytest.raises(AssertionError, match="Not equal"):
        _run_guarded(compiled(graph, inputs).executable().plan, inputs)
