"""Three stand-ins for a GPU: its routes on the CPU, lowering for CUDA, and compiling for a card."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import topologies

import jaxgraph
from jaxgraph.compiler import Options
from jaxgraph.compiler.partitions.grouping import make_partitions
from jaxgraph.compiler.planning import plan
from jaxgraph.compiler.xla import compile_lowered
from jaxgraph.frontend import infer, load, shipped_cases
from jaxgraph.kernels import backends
from jaxgraph.kernels.gpu.scope import GpuScope

# What XLA's compiler asks about a card, for an H100.
_CARD = """
platform_name: "CUDA"
device_description_str: "H100"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 12 minor: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


def require_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("no GPU")


def route_on_cpu(monkeypatch, try_out=False):
    """Plan for the CPU as for a GPU. Trying each route out would double the compiles."""
    if not try_out:
        monkeypatch.setattr(GpuScope, "try_out", lambda scope, step: None)
    for module in (backends, plan):
        monkeypatch.setattr(module, "is_gpu", lambda device: True)


def replace_cudnn(monkeypatch):
    """JAX's plain attention stands in for cuDNN's. It refuses f16 on the CPU."""
    attend = jax.nn.dot_product_attention

    def plain(*operands, implementation, **options):
        dtype = operands[0].dtype
        wide = jax.tree.map(
            lambda x: x.astype("float32" if dtype == "float16" else dtype), operands
        )
        return attend(*wide, implementation="xla", **options).astype(dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", plain)


def assume_cudnn(monkeypatch):
    """Let attention trace without the library."""
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version, lambda: 91200)


@functools.cache
def described_card():
    return topologies.get_topology_desc("", "cuda", target_config=_CARD, topology="1x1x1").devices[
        0
    ]


def plan_for_described_card(monkeypatch):
    """XLA's CUDA plugin compiles for a card that is only described. It cannot run the result."""
    try:
        card = described_card()
    except NotImplementedError:
        pytest.skip("needs the cuda extra, and JAX_PLATFORMS=cpu where there is no GPU")
    assume_cudnn(monkeypatch)
    monkeypatch.setattr(GpuScope, "try_out", lambda scope, step: None)
    monkeypatch.setattr(plan, "find_device", lambda engine: card)


def partition(graph, fold=False, **options):
    """The whole graph, or with `fold` all that does not depend on its constants alone."""
    constants = {t.id for t in graph.inputs if fold and t.role == "constant"}
    chosen = Options(**options)
    (only,) = make_partitions(plan.make_plan(graph, constants, chosen, True), chosen)
    return only


def optimised_hlo(graph, fold=False, triton=True, **options):
    """Autotuning needs a card, so XLA takes its first choice of every kernel."""
    flags = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": triton}
    whole = partition(graph, fold, **options)
    return compile_lowered(whole.traced().lower(), whole.device, flags).as_text()


def shipped_graphs():
    return [pytest.param(lambda name=name: infer(load(name)), id=name) for name in shipped_cases()]


def imported_graphs():
    def from_onnx():
        import onnx_models  # which skips without the extra

        return jaxgraph.load(onnx_models.encoder(2, 8))

    def from_jax():
        x = np.ones((64, 64), "f4")
        return jaxgraph.from_jax(jax.grad(lambda w: jax.nn.softmax(x @ w).std()), x)

    return [pytest.param(from_onnx, id="onnx"), pytest.param(from_jax, id="jax")]
