"""The loop that calls an executable's partitions in turn, for plain calls and for `bind`."""

import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxgraph.compiler import events
from jaxgraph.compiler.buffers import Recycler
from jaxgraph.compiler.partitions.partition import Partition
from jaxgraph.compiler.partitions.transfers import Copies, Transfer, moved


class PartitionCall(NamedTuple):
    """Its operands and results go by their keys among the values of a run."""

    partition: Partition
    compiled: jax.stages.Compiled
    constants: Mapping[int, jax.Array]
    operand_keys: Sequence[Hashable]
    result_keys: Sequence[Hashable]
    spent_keys: Sequence[Hashable] = ()  # no later call reads these
    recycler: Recycler | None = None  # gives the buffers for its results


def run_schedule(
    schedule: Sequence[PartitionCall],
    values: dict[Any, Any],
    transfers: Sequence[Transfer],
    copies: Copies | None,
    waits: bool,
) -> None:
    """Add each call's results to `values`. With `waits`, each ends before the next begins.

    `copies` holds the operands that are on their devices already. Without it, none is moved and
    no listener is told.
    """
    for partition, compiled, constants, operand_keys, result_keys, spent_keys, recycler in schedule:
        values |= constants
        operands = [values[key] for key in operand_keys]
        if recycler:
            operands += recycler.take()
        if copies is None:
            results = compiled(*operands)
        else:
            operands = _deliver(partition, operand_keys, operands, transfers, copies)
            results = _run_observed(partition, compiled, operands)
        if waits or recycler:
            finish(results)
        if recycler:
            results = recycler.lend(results)
        values.update(zip(result_keys, results))  # noqa: B905
        for key in spent_keys:
            del values[key]


def finish(results: Sequence[jax.Array]) -> None:
    """Wait, even through an interrupt: the caller may go on to drop the code that is running."""
    try:
        results[0].block_until_ready()
    except BaseException:
        results[0].block_until_ready()
        raise


def _run_observed(
    partition: Partition, compiled: jax.stages.Compiled, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """The slow road, on which listeners are told the partition's time."""
    start = time.perf_counter()
    results: list[jax.Array] = compiled(*operands)
    if events.listeners:
        finish(results)
        events.emit(events.Event("exec", partition, (time.perf_counter() - start) * 1e3))
    return results


def _deliver(
    partition: Partition,
    keys: Sequence[Hashable],
    operands: Sequence[Any],
    transfers: Sequence[Transfer],
    copies: Copies,
) -> list[jax.Array]:
    """`operands` on the partition's device. `copies` holds what this run has moved so far."""
    arriving = {each.tensor.id: each for each in transfers if each.reader is partition}
    delivered = list(operands)
    positions = {key: position for position, key in enumerate(keys)}
    for tensor in (t for t in partition.inputs if t.id in positions):
        position = positions[tensor.id]
        key = (tensor.id, partition.device)
        if key in copies:
            delivered[position] = copies[key]
            continue
        start = time.perf_counter()
        delivered[position] = moved(operands[position], partition.device)
        if transfer := arriving.get(tensor.id):
            copies[key] = delivered[position]
            if events.listeners:
                copies[key].block_until_ready()
                ms = (time.perf_counter() - start) * 1e3
                events.emit(events.Event("transfer", partition, ms, transfer=transfer))
    return delivered
