"""Have XLA compile what JAX has lowered."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxgraph.compiler.devices import Device

_OPTIONS: Mapping[str, dict[str, bool | int]] = {
    "cpu": {
        "xla_cpu_enable_fast_min_max": False,  # those swallow NaN
        # At 512 bits, the LLVM of older jaxlibs aborts the process on some transposing loops.
        "xla_cpu_prefer_vector_width": 512 if jax.__version_info__ >= (0, 12) else 256,
    },
}


# A profile of a CUDA graph names the graph, and not the kernels in it.
SINGLE_LAUNCHES: Mapping[str, Any] = {"xla_gpu_enable_command_buffer": ""}


def xla_options(device: Device, deterministic: bool = False) -> dict[str, Any]:
    options = dict(_OPTIONS.get(device.platform, {}))
    if deterministic and device.platform == "gpu":
        options["xla_gpu_exclude_nondeterministic_ops"] = True
    return options


def compile_lowered(
    lowered: jax.stages.Lowered, device: Device, options: dict[str, Any] | None
) -> jax.stages.Compiled:
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError:
        if device.platform != "gpu":
            raise
    # XLA fuses some products with a broadcast that it then cannot tile. cuBLAS takes any product.
    return lowered.compile((options or {}) | {"xla_gpu_enable_triton_gemm": False})
