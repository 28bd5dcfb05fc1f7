"""The table from JAX's primitives to the rules that write them as ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from jaxgraph.frontend.jax_import.emitter import Emitter, Type
from jaxgraph.graph import DType, Shape, Tensor

# The floats on which our ops round as JAX does. On 8-bit ones, oneDNN rounds twice.
FLOATS = (DType.f32, DType.bf16, DType.f16)
INTEGERS = (DType.s64, DType.s32, DType.s8, DType.u8)
VALUES = (*FLOATS, *INTEGERS, DType.boolean)


@dataclass(frozen=True)
class Site:
    """An equation that is being imported. None of its tensors is empty, or of a foreign type."""

    emit: Emitter
    params: Mapping[str, Any]
    types: Sequence[Type]  # of its results
    reader: Any  # the one equation that reads its first result, or None
    # For each operand, the equation that made it with that equation's operands, or None.
    sources: Sequence[tuple[Any, Sequence[Tensor]] | None]
    # Imports a JAX function of some tensors, for a rule that is best written in other primitives.
    trace: Callable[..., Sequence[Tensor]]

    @property
    def dtype(self) -> DType:
        return self.types[0][0]

    @property
    def shape(self) -> Shape:
        return self.types[0][1]


# It takes the site and the operands. None leaves the equation to XLA, as an opaque op.
Rule: TypeAlias = Callable[..., Tensor | Sequence[Tensor] | None]
_Rule = TypeVar("_Rule", bound=Rule)

RULES: dict[str, list[Rule]] = {}


def rule(*primitives: str) -> Callable[[_Rule], _Rule]:
    """Several rules for one primitive are tried in turn."""

    def register(function: _Rule) -> _Rule:
        for name in primitives:
            RULES.setdefault(name, []).append(function)
        return function

    return register


def float_rule(*primitives: str) -> Callable[[_Rule], _Rule]:
    """A rule for equations whose operands and results are all `FLOATS`."""

    def register(function: _Rule) -> _Rule:
        @rule(*primitives)
        def on_floats(site: Site, *operands: Tensor) -> Tensor | Sequence[Tensor] | None:
            types = (*(x.dtype for x in operands), *(dtype for dtype, _ in site.types))
            return function(site, *operands) if all(x in FLOATS for x in types) else None

        return function

    return register
