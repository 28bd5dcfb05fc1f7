"""What the compiler tells those who listen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from jaxgraph.compiler.partitions.partition import Partition
from jaxgraph.compiler.partitions.transfers import Transfer


@dataclass(frozen=True)
class Event:
    kind: Literal["compile", "exec", "transfer"]
    partition: Partition
    ms: float
    cache_hit: bool = False
    transfer: Transfer | None = None  # its reader is `partition`


Listener = Callable[[Event], None]

# While there is a listener, every partition is awaited and timed.
listeners: list[Listener] = []


def emit(event: Event) -> None:
    for listener in tuple(listeners):
        listener(event)


def emit_compile(partition: Partition) -> None:
    emit(Event("compile", partition, partition.planning_ms + partition.compile_ms))


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
