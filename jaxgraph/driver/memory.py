"""Skip a case that would not fit in memory, before it allocates."""

from jaxgraph.driver.cases import Settings
from jaxgraph.driver.environment import available_bytes
from jaxgraph.driver.status import Status, Verdict
from jaxgraph.graph import Graph

_REFERENCE_BYTES_PER_ELEMENT = 12  # float64, and half as much again for temporaries


def require_memory(graph: Graph, settings: Settings) -> None:
    needed, limit = estimate_bytes(graph, settings), settings.max_memory or available_bytes()
    if settings.check_memory and needed > limit:
        message = f"needs about {needed >> 20:,} MiB, and {limit >> 20:,} MiB are available"
        raise Verdict(Status.SKIPPED, "Not enough RAM", message)


def estimate_bytes(graph: Graph, settings: Settings) -> int:
    ports = sum(t.nbytes for t in (*graph.inputs, *graph.outputs))
    largest_op = max(sum(t.size for t in (*op.inputs, *op.outputs)) for op in graph.ops)
    program = ports + 4 * largest_op  # XLA widens narrow types to f32
    total = ports + program  # the host's copy, and the fused program's
    if settings.baselines and settings.timed:
        total += program + sum(t.nbytes for t in graph.tensors.values())
    if settings.checked:
        total += _REFERENCE_BYTES_PER_ELEMENT * largest_op
    if settings.timed and settings.cold_cache:
        total += (3 if settings.baselines else 1) * (settings.cold_cache.pool_bytes + 2 * ports)
    return total
