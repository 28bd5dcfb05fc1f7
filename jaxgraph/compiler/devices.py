"""Devices by the names of engines."""

import re
from typing import Any

import jax

from jaxgraph.graph import GraphError

Device = Any  # jax.Device, which has no static type


def engine_name(device: Device) -> str:
    """Such as `cpu:1`: the name under which `find_device` finds it."""
    return f"{device.platform}:{jax.local_devices(backend=device.platform).index(device)}"


def find_device(engine: str) -> Device:
    """The device that `cpu`, `gpu` or either with `:N` names. Never a stand-in for it."""
    if not (match := re.fullmatch(r"(cpu|gpu)(?::([0-9]{1,9}))?", engine)):
        raise GraphError(f"unknown engine {engine!r}", hint="use cpu, gpu, cpu:N or gpu:N")
    platform, index = match[1], int(match[2] or 0)
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        raise GraphError(
            f"engine {engine} is not available: JAX finds no {platform.upper()}",
            hint="a GPU needs its driver and `pip install 'jaxgraph[cuda]'`; or use engine cpu",
        ) from None
    if index >= len(devices):
        more = "; JAX_NUM_CPU_DEVICES=N makes more" if platform == "cpu" else ""
        raise GraphError(
            f"engine {engine} is not available: JAX finds {len(devices)} {platform.upper()} "
            "device(s)",
            hint=f"devices count from 0{more}",
        )
    return devices[index]
