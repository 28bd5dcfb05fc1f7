"""Foresee which result JAX will put in each donated argument's buffer.

A kernel that is told so updates it in place. Else XLA copies the argument, or the result. A wrong
guess costs such a copy, and changes no value.
"""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class Donated:
    """The arguments that are, whether they come by position or by name."""

    positions: frozenset[int] = frozenset()
    names: frozenset[str] = frozenset()

    @staticmethod
    def of(function: Callable[..., Any], jit_options: Mapping[str, Any]) -> "Donated":
        positions, names = (
            _as_set(jit_options.get(key)) for key in ("donate_argnums", "donate_argnames")
        )
        if bool(positions) != bool(names):
            with suppress(TypeError, ValueError):  # it has no signature
                for position, name in enumerate(inspect.signature(function).parameters):
                    if position in positions or name in names:
                        positions, names = positions | {position}, names | {name}
        return Donated(positions, names)

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        by_position = [x for position, x in enumerate(args) if position in self.positions]
        return jax.tree.leaves((by_position, {k: x for k, x in kwargs.items() if k in self.names}))


def _as_set(given: Any) -> frozenset[Any]:
    return frozenset(jax.tree.leaves(list(given) if isinstance(given, range | set) else given))


def donors(results: Sequence[Any], donated: Sequence[Any]) -> list[Any]:
    """For the type of each result, the first of the donated variables left that has it, or None."""
    queues: dict[Any, deque[Any]] = defaultdict(deque)
    for variable in donated:
        queues[variable.aval.shape, variable.aval.dtype].append(variable)
    alike = (queues[aval.shape, aval.dtype] for aval in results)
    return [queue.popleft() if queue else None for queue in alike]
