"""The table from op kinds to their NumPy definitions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from numpy.typing import NDArray

from jaxgraph.graph import DType, GraphError, Op

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Reference:
    """One op's definition: operands by position, then the attributes that it names.

    A parameter called `op` receives the op itself. Results past the op's last output are dropped.
    """

    function: Callable[..., Any]
    exact: bool = False  # only moves or picks values, so it needs no float64 and has no error
    elementwise: bool = False  # may be applied to any matching pieces of its broadcast operands
    batch_axes: Callable[[Op], int] | None = None  # the same, for so many leading axes only

    @cached_property
    def _keywords(self) -> frozenset[str] | None:
        """The names that the function takes, or None if it takes any."""
        parameters = inspect.signature(self.function).parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return None
        return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)

    def __call__(self, op: Op, operands: Sequence[Array]) -> Sequence[Array]:
        offered, names = {**op.attrs, "op": op}, self._keywords
        keywords = op.attrs if names is None else {n: offered[n] for n in names if n in offered}
        if str(getattr(self.function, "__module__", "")).startswith(f"{__package__}."):
            results = self.function(*operands, **keywords)
        else:
            results = self._call_users(op, operands, keywords)
        return results[: len(op.outputs)] if isinstance(results, tuple | list) else [results]

    def _call_users(self, op: Op, operands: Sequence[Array], keywords: Mapping[str, Any]) -> Any:
        pairs = zip(operands, op.inputs, strict=True)
        operands = [x.astype("int64") if t.dtype is DType.s32 else x for x, t in pairs]  # to index
        try:
            return self.function(*operands, **keywords)
        except (GraphError, MemoryError):
            raise
        except Exception as error:
            raise GraphError(
                f"its reference raised {type(error).__name__}: {error}",
                hint="correct the reference, or give `check` inputs that it accepts",
                op=op,
            ) from error


REFERENCES: dict[str, Reference] = {}


def register(
    kind: str,
    *,
    exact: bool = False,
    elementwise: bool = False,
    batch_axes: Callable[[Op], int] | None = None,
) -> Callable[[Function], Function]:
    """Make the decorated function the reference for ops of `kind`."""

    def add(function: Function) -> Function:
        REFERENCES[kind] = Reference(function, exact, elementwise, batch_axes)
        return function

    return add


def lookup(op: Op) -> Reference:
    if op.kind not in REFERENCES:
        raise GraphError(
            "this kind has no NumPy reference, so it cannot be checked",
            hint="register it with @jaxgraph.op, or give it one with jaxgraph.reference.register",
            op=op,
        )
    return REFERENCES[op.kind]
