import jax
import pytest
from explained import two_layers

from jaxgraph import Builder, GraphError, load, sample_inputs
from jaxgraph.compiler import Options
from jaxgraph.driver.explain.profile import TraceSpan, profile_kernels, share_time, until_read
from jaxgraph.driver.explain.reading import describe_fusion
from jaxgraph.driver.explain.roofline import Roofline, product_type, standing
from jaxgraph.driver.timing import Budget
from jaxgraph.driver.timing.contender import Contender
from jaxgraph.frontend import shipped_cases

ONCE = Budget(runs=1, warm_up=False)


def bound_of(graph, **options):
    return Contender.of(graph, sample_inputs(graph), Options(**options)).bound


def profiled(graph, **options):
    bound = bound_of(graph, **options)
    fusion = describe_fusion(bound.executable)
    return fusion, profile_kernels(bound, bound, fusion, ONCE)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("case", shipped_cases())
def test_every_op_is_accounted_for_and_the_profiler_sees_every_kernel(case, kernels):
    fusion, profile = profiled(load(case), kernels=kernels)
    assert profile.launches == len(fusion.kernels)
    assert all(ms > 0 for ms in profile.kernels_ms)
    for op in fusion.graph.ops:
        assert bool(fusion.homes[op.id]) != (op.id in fusion.removed)
        assert fusion.homes[op.id] or op.kind not in ("MatMul", "Convolution")
    assert all(kernel.op_ids or kernel.is_copy for kernel in fusion.kernels)


def test_kernels_of_one_name_in_different_partitions_are_timed_apart():
    fusion, profile = profiled(two_layers(), policy="debug")
    assert len({kernel.name for kernel in fusion.kernels}) < len(fusion.kernels)
    assert profile.launches == len(fusion.kernels)
    assert all(ms > 0 for ms in profile.kernels_ms)


def test_kernels_that_overlap_share_the_time():
    spans = [
        TraceSpan("a", 0, 10),
        TraceSpan("b", 6, 12),
        TraceSpan("c", 20, 21),
        TraceSpan("d", 21, 21),
    ]
    assert share_time(spans) == {"a": 8, "b": 4, "c": 1, "d": 0}


def test_a_profile_in_progress_is_reported_and_left_running(tmp_path):
    with jax.profiler.trace(tmp_path), pytest.raises(GraphError, match="one profile at a time"):
        profiled(two_layers())
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_the_nearer_roof_binds():
    fusion = describe_fusion(bound_of(two_layers()).executable)
    kernel = max(fusion.kernels, key=lambda each: each.flops)
    gflops, gbytes = kernel.flops / 1e6, kernel.nbytes / 1e6  # in one millisecond
    found = standing(fusion, kernel, 1.0, Roofline({"f32": 2 * gflops}, 10 * gbytes, 0))
    assert (found.bound, found.fraction) == ("compute", pytest.approx(0.5))
    found = standing(fusion, kernel, 1.0, Roofline({"f32": 10 * gflops}, 4 * gbytes, 0))
    assert (found.bound, found.fraction) == ("memory", pytest.approx(0.25))


def test_a_product_is_held_against_the_peak_of_its_own_type():
    b = Builder("bf16")
    b.input("x", [32, 64]) @ b.constant("w", [64, 64])
    for graph, expected in ((b.build(), "bf16"), (load("layers/linear_int8"), "int8")):
        fusion = describe_fusion(bound_of(graph).executable)
        assert product_type(fusion, max(fusion.kernels, key=lambda k: k.flops)) == expected


def test_a_kernel_has_ended_when_its_reader_starts():
    spans = [TraceSpan("late", 0, 100), TraceSpan("beside", 2, 10), TraceSpan("reader", 10, 90)]
    shares = share_time(until_read(spans, {"late": ["reader", "unseen"]}))
    assert shares == {"late": 6, "beside": 4, "reader": 80}
