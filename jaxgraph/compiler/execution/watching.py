"""Watchers see each new executable before XLA compiles it. Unlike listeners, they slow no run."""

from collections.abc import Callable

from jaxgraph.compiler import events
from jaxgraph.compiler.execution.executable import Executable

watchers: list[Callable[[Executable], None]] = []


def is_observed() -> bool:
    return bool(events.listeners or watchers)


def announce(executable: Executable) -> None:
    for watcher in tuple(watchers):
        watcher(executable)
