"""Tensors that one device writes and another reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxgraph.compiler.devices import Device, engine_name
from jaxgraph.compiler.partitions.partition import Partition
from jaxgraph.graph import Tensor

Copies = dict[tuple[int, Device], jax.Array]  # by tensor id and the device that holds the copy


@dataclass(frozen=True)
class Transfer:
    """A copy that every run makes. Inputs and constants need none: they wait where needed."""

    tensor: Tensor
    source: str  # an engine, such as cpu:1
    target: str
    reader: Partition  # the first on the target that needs it


def find_transfers(partitions: Sequence[Partition]) -> tuple[Transfer, ...]:
    """One for each tensor and receiving device, in the order of a run."""
    homes = {t.id: partition.device for partition in partitions for t in partition.outputs}
    found: dict[tuple[int, Device], Transfer] = {}
    for reader in partitions:
        for tensor in reader.inputs:
            if (home := homes.get(tensor.id, reader.device)) != reader.device:
                transfer = Transfer(tensor, engine_name(home), engine_name(reader.device), reader)
                found.setdefault((tensor.id, reader.device), transfer)
    return tuple(found.values())


def moved(array: Any, device: Device) -> jax.Array:
    if isinstance(array, jax.Array) and array.device == device:
        return array
    copy: jax.Array = jax.device_put(array, device)
    return copy


def place_inputs(partitions: Sequence[Partition], inputs: Mapping[int, jax.Array]) -> Copies:
    """Each input on every device that reads it."""
    needs = {(t.id, each.device) for each in partitions for t in each.inputs if t.id in inputs}
    return {(tensor_id, device): moved(inputs[tensor_id], device) for tensor_id, device in needs}
