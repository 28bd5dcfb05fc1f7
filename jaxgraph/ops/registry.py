"""The table of op kinds. A kind is a JAX function; its signature is its schema."""

from __future__ import annotations

import inspect
import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax

from jaxgraph.graph import Attr, DType, FpMath, GraphError, Op, Tensor
from jaxgraph.graph.dtypes import FILE_TYPES
from jaxgraph.graph.errors import suggest
from jaxgraph.ops import storage
from jaxgraph.ops.attributes import Attribute
from jaxgraph.ops.numerics import isolate_high_rank, narrow, widen
from jaxgraph.ops.traits import Role, Traits

Function = TypeVar("Function", bound=Callable[..., Any])
DTypes = Collection[DType]

FLOATS: DTypes = tuple(dtype for dtype in FILE_TYPES if dtype.is_float)
NUMBERS: DTypes = tuple(dtype for dtype in FILE_TYPES if dtype not in (DType.s64, DType.boolean))
INTEGERS: DTypes = tuple(dtype for dtype in NUMBERS if dtype.is_integer)
VALUES: DTypes = (*NUMBERS, DType.boolean)  # all that can be computed on
ANY: DTypes = FILE_TYPES
INDICES: DTypes = (DType.s32, DType.s64)

_CONTEXT = ("node", "fpmath")  # keyword parameters that are not attributes
_UNKNOWN = Traits()


def like_first_input(node: Op) -> Sequence[DType]:
    return [node.inputs[0].dtype]


@dataclass(frozen=True, eq=False)
class OpDef:
    """All that is known about one kind of op."""

    kind: str
    function: Callable[..., Any]
    operands: Mapping[str, DTypes]  # in order, with the types that each takes
    min_inputs: int
    max_inputs: float  # infinite if the last operand repeats
    attrs: Mapping[str, Attribute]
    results: Sequence[DTypes]  # the last entry holds for any further results
    default_results: Callable[[Op], Sequence[DType]]
    widens: bool
    computes_s64: bool
    keywords: Collection[str]
    traits: Traits

    def complete(self, given: Mapping[str, Any]) -> dict[str, Attr]:
        """The given attributes checked and in canonical form, with the defaults filled in."""
        for name in given:
            if name not in self.attrs:
                known = f"{self.kind} takes {', '.join(self.attrs) or 'no attributes'}"
                hint = suggest(str(name), self.attrs) or known
                raise GraphError(f"unknown attribute {reprlib.repr(name)}", hint=hint)
        attrs = {}
        for name, attribute in self.attrs.items():
            if name in given:
                attrs[name] = attribute.convert(name, given[name])
            elif attribute.required:
                raise GraphError(f"the required attribute {name} is missing")
            elif attribute.default is not None:
                attrs[name] = attribute.convert(name, attribute.default)
        return attrs

    def call(self, node: Op, operands: Sequence[jax.Array], fpmath: FpMath) -> Any:
        available = {**node.attrs, "node": node, "fpmath": fpmath}
        keywords = {name: available[name] for name in self.keywords}
        return self.function(*(map(widen, operands) if self.widens else operands), **keywords)

    def check_counts(self, node: Op) -> None:
        if not self.min_inputs <= len(node.inputs) <= self.max_inputs:
            listed = [name + "?" * (n >= self.min_inputs) for n, name in enumerate(self.operands)]
            raise GraphError(f"got {len(node.inputs)} inputs, but takes ({', '.join(listed)})")
        if not node.outputs:
            raise GraphError("the op has no outputs")

    def check_types(self, node: Op) -> None:
        names = list(self.operands)
        for position, tensor in enumerate(node.inputs):
            name = names[min(position, len(names) - 1)]
            _check_type(f"input {name}", tensor.dtype, self.operands[name])
        for position, tensor in enumerate(node.outputs):
            allowed = self.results[min(position, len(self.results) - 1)]
            _check_type(f"output {position}", tensor.dtype, allowed)


def _check_type(name: str, dtype: DType, allowed: DTypes) -> None:
    if dtype not in allowed:
        quantized = dtype.is_integer and dtype.bits <= 8 and allowed == FLOATS
        raise GraphError(
            f"{name} is {dtype}, but must be one of {', '.join(allowed)}",
            hint="quantized graphs wrap float ops in Dequantize and Quantize" if quantized else "",
        )


OPS: dict[str, OpDef] = {}


def op(
    kind: str,
    traits: Traits = _UNKNOWN,
    *,
    types: Mapping[str, DTypes] | None = None,
    results: Sequence[DTypes] = (FLOATS,),
    default_results: Callable[[Op], Sequence[DType]] = like_first_input,
    attrs: Mapping[str, Attribute] | None = None,
    widens: bool = True,
    computes_s64: bool = False,
    built_in: bool = True,
) -> Callable[[Function], Function]:
    """Register a JAX function as an op kind.

    Positional parameters are the op's inputs, optional if they have a default. Keyword-only
    ones are its attributes, typed by their annotation or default; `node` and `fpmath` instead
    receive the `Op` and the graph's `FpMath`. The function returns one array or several, of
    which a graph may use the first few. They are converted to the graph's output types.

    Args:
        traits: What the compiler, the checks and the reports may assume of it.
        types: The types that an input takes, by parameter name. Unlisted ones take floats.
        results: The types that each output may have.
        default_results: The outputs that the builder gives an op unless told otherwise.
        attrs: Further attributes, which the function reads from `node`.
        widens: Whether float inputs arrive as f32.
        computes_s64: Whether s64 may stand wherever s32 may. It then arrives as int64, not as
            word pairs, except in the role of an index.
        built_in: False for a user's kind, whose code may differ from one process to the next.
    """

    def admitted(dtypes: DTypes) -> DTypes:
        is_added = computes_s64 and DType.s32 in dtypes and DType.s64 not in dtypes
        return (*dtypes, DType.s64) if is_added else dtypes

    def register(function: Function) -> Function:
        if kind in OPS or kind in ("End", "Wildcard") or not kind.isidentifier():
            raise GraphError(f"cannot register {kind!r}: the name is taken or is no identifier")
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        inputs = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        variadic = any(p.kind is p.VAR_POSITIONAL for p in inputs)
        OPS[kind] = OpDef(
            kind,
            function,
            operands={p.name: admitted((types or {}).get(p.name, FLOATS)) for p in inputs},
            min_inputs=sum(p.default is p.empty for p in inputs),
            max_inputs=math.inf if variadic else len(inputs),
            attrs={p.name: _attribute(p) for p in keywords if p.name not in _CONTEXT}
            | dict(attrs or {}),
            results=list(map(admitted, results)),
            default_results=default_results,
            widens=widens,
            computes_s64=computes_s64,
            keywords=[p.name for p in keywords],
            traits=replace(traits, built_in=built_in),
        )
        return function

    return register


def _attribute(parameter: inspect.Parameter) -> Attribute:
    annotated = parameter.annotation is not parameter.empty
    if parameter.default is parameter.empty:
        return Attribute(parameter.annotation if annotated else float, required=True)
    kind = parameter.annotation if annotated else type(parameter.default)
    return Attribute(kind, parameter.default)


def definition(kind: str) -> OpDef:
    if kind not in OPS:
        raise GraphError(f"unknown op kind {reprlib.repr(kind)}", hint=suggest(kind, OPS))
    return OPS[kind]


def traits_of(op: Op | str) -> Traits:
    """Those of an op or a kind. Nothing is assumed of a kind that is not registered."""
    spec = OPS.get(op if isinstance(op, str) else op.kind)
    return spec.traits if spec else _UNKNOWN


def inputs_with_role(op: Op, *roles: Role) -> list[Tensor]:
    traits = traits_of(op)
    return [tensor for position, tensor in enumerate(op.inputs) if traits.role(position) in roles]


def flops(op: Op) -> int:
    """Two for each multiply-add of a product; one for each element of any other arithmetic.

    They are counted from the op's definition, so that every algorithm gets the same credit.
    """
    return traits_of(op).flops(op)


def total_flops(ops: Iterable[Op]) -> int:
    return sum(map(flops, ops))


def reduction_length(op: Op) -> int:
    """How many terms go into one result. At least 1, also for an op that sums nothing."""
    if not op.inputs or not (op.inputs[0].rank and op.inputs[0].size and op.outputs[0].size):
        return 1
    traits = traits_of(op)
    if traits.terms:
        return max(traits.terms(op), 1)
    return max(op.inputs[0].shape) if traits.may_reduce or traits.product else 1  # along any axis


def lower_op(op: Op, operands: Sequence[jax.Array], fpmath: FpMath) -> list[jax.Array]:
    """The results of `op`, at logical shapes and in its output types."""
    spec = OPS[op.kind]
    data = [n for n in range(len(op.inputs)) if spec.traits.role(n) not in ("index", "condition")]
    types = {op.inputs[n].dtype for n in data}
    if not spec.computes_s64 or DType.s64 not in (*types, op.outputs[0].dtype):
        return _apply(spec, op, operands, fpmath)
    if len(types) > 1 or (
        spec.traits.family != "unary" and op.outputs[0].dtype not in (*types, DType.boolean)
    ):
        raise GraphError("s64 does not mix with other types", hint="Convert changes a type")
    with jax.enable_x64(True):
        wide = [
            storage.from_storage(x, t.dtype) if n in data else x
            for n, (x, t) in enumerate(zip(operands, op.inputs, strict=True))
        ]
        results = zip(_apply(spec, op, wide, fpmath), op.outputs, strict=True)
        return [storage.to_storage(y, t.dtype) for y, t in results]


def _apply(spec: OpDef, op: Op, operands: Sequence[jax.Array], fpmath: FpMath) -> list[jax.Array]:
    returned = spec.call(op, operands, fpmath)
    results = returned if isinstance(returned, tuple | list) else [returned]
    if len(results) < len(op.outputs):
        raise GraphError(
            f"{len(op.outputs)} outputs are declared, but these inputs and attributes give "
            f"{len(results)}"
        )
    pairs = zip(results, op.outputs, strict=False)
    return [isolate_high_rank(narrow(value, t.dtype)) for value, t in pairs]
