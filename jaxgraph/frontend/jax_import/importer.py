"""Walk a jaxpr: inline its calls, apply the rules, and leave the rest as opaque ops."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxgraph.frontend.jax_import import graph_ops, locations, opaque, random_bits, values
from jaxgraph.frontend.jax_import.control_flow import control_flow, stays_apart
from jaxgraph.frontend.jax_import.emitter import Emitter
from jaxgraph.frontend.jax_import.rules import RULES, Site
from jaxgraph.graph import DType, Graph, Tensor
from jaxgraph.graph.subgraphs import upstream
from jaxgraph.ops import storage
from jaxgraph.ops.jaxprs import inner_jaxpr, is_call
from jaxgraph.ops.opaque import Body

FUSED = "jaxgraph_fused"  # the primitive by which `jaxgraph.jit` calls a jaxpr


class _Place(NamedTuple):
    """That of the call whose body is being inlined."""

    scope: str = ""
    location: str = ""
    is_final: bool = False  # whether the lines inside the body are not to be believed


def import_jaxpr(
    closed: Any, names: Sequence[str] = (), locate: bool = False, scopes_alone: bool = False
) -> Body:
    """The jaxpr must pass `has_tensors_alone`. `names` are those of its arguments.

    Under `scopes_alone`, an op is named for its equation's outermost `jax.named_scope`.
    """
    return _Importer(locate, scopes_alone).body(closed, names, _Place())


class _Importer:
    def __init__(self, locate: bool, scopes_alone: bool) -> None:
        self.emit, self._locate, self._scopes_alone = Emitter(), locate, scopes_alone
        self._arrays: dict[int, tuple[Any, Tensor]] = {}  # by identity, those closed over
        self._values: dict[int, Any] = {}
        self._last_effect: list[Tensor] = []

    def body(self, closed: Any, names: Sequence[str], place: _Place) -> Body:
        avals = [variable.aval for variable in getattr(closed, "jaxpr", closed).invars]
        arguments = [
            self.emit.input(*values.tensor_type(aval), "variable", name)
            for aval, name in zip(avals, names or [""] * len(avals), strict=True)
        ]
        results = self._inline(closed, arguments, place)
        given = {t.id for t in self.emit.inputs}
        outputs = {t.id: t for t in (*results, *self._last_effect) if t.id not in given}
        graph = upstream(Graph(tuple(self.emit.ops), (), ()), list(outputs.values()))
        return Body(replace(graph, inputs=(*self.emit.inputs,), values=self._values), (*results,))

    def _inline(self, closed: Any, arguments: Sequence[Tensor], place: _Place) -> list[Tensor]:
        jaxpr = getattr(closed, "jaxpr", closed)
        tensors = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            tensors[variable] = self._constant(value, variable.aval)

        def read(atom: Any) -> Tensor:
            is_literal = isinstance(atom, core.Literal)
            return self._constant(atom.val, atom.aval) if is_literal else tensors[atom]

        only_readers = _only_readers(jaxpr)
        sources: dict[Any, tuple[Any, Sequence[Tensor]]] = {}
        for equation in values.read_equations(jaxpr):
            here = self._place_of(equation, place)
            primitive = "" if self._scopes_alone else equation.primitive.name
            self.emit.name = "/".join(filter(None, [here.scope, primitive]))
            self.emit.location = here.location
            operands = list(map(read, equation.invars))
            site = Site(
                self.emit,
                equation.params,
                [values.tensor_type(variable.aval) for variable in equation.outvars],
                next((only_readers.get(variable) for variable in equation.outvars), None),
                [None if isinstance(x, core.Literal) else sources.get(x) for x in equation.invars],
                self._tracer(here),
            )
            results = self._equation(equation, site, operands, here)
            assert [(t.dtype, t.shape) for t in results] == site.types, equation
            tensors.update(zip(equation.outvars, results, strict=True))
            sources.update(dict.fromkeys(equation.outvars, (equation, operands)))
        return list(map(read, jaxpr.outvars))

    def _place_of(self, equation: Any, outer: _Place) -> _Place:
        if self._scopes_alone and (scopes := equation.source_info.name_stack.stack):
            return outer if outer.is_final else _Place(scopes[0].name, is_final=True)
        if not self._locate or outer.is_final:
            return outer
        scope = "/".join(filter(None, [outer.scope, str(equation.source_info.name_stack)]))
        return _Place(scope, locations.location(equation) or outer.location)

    def _tracer(self, place: _Place) -> Callable[..., Sequence[Tensor]]:
        def trace(function: Callable[..., Any], *tensors: Tensor) -> Sequence[Tensor]:
            closed = jax.make_jaxpr(function)(*map(storage.spec, tensors))
            return self._inline(closed, tensors, place._replace(is_final=True))

        return trace

    def _constant(self, value: Any, aval: Any, name: str = "") -> Tensor:
        if id(value) in self._arrays:
            return self._arrays[id(value)][1]
        dtype, shape = values.tensor_type(aval)
        with jax.core.eval_context():
            array = np.asarray(values.logical(value, aval), dtype.numpy)
        if array.size == 1:
            return self.emit.constant(array.reshape(()), dtype, shape)
        tensor = self.emit.input(dtype, shape, "constant", name)
        self._arrays[id(value)], self._values[tensor.id] = (value, tensor), array
        return tensor

    def _equation(
        self, equation: Any, site: Site, operands: Sequence[Tensor], place: _Place
    ) -> Sequence[Tensor]:
        name = equation.primitive.name
        if equation.primitive is graph_ops.OP:
            kind, attrs = site.params["kind"], dict(site.params["attrs"])
            return self.emit.multi_op(kind, operands, site.types, **attrs)
        if equation.primitive is graph_ops.CONSTANT:
            constant = site.params["constant"]
            return [self._constant(constant.array, equation.outvars[0].aval, constant.name)]
        if equation.primitive is graph_ops.INPUT:
            return [self.emit.input(site.dtype, site.shape, "variable", site.params["name"])]
        if name == "convert_element_type" and (number := self._narrowed(site, *operands)):
            return [number]
        is_ours = name == FUSED and equation.params["options"] is None
        if is_ours or (is_call(equation) and not stays_apart(equation)):
            inner = inner_jaxpr(equation)
            if plain := _plain_form(inner):
                return site.trace(plain, *operands)
            if values.has_tensors_alone(inner):
                if self._locate and not place.is_final and locations.is_part_of_jax(inner):
                    place = place._replace(is_final=True)
                return self._inline(inner, operands, place)
        if _is_ordinary(site, operands):
            for rule in RULES.get(name, ()):
                if (results := rule(site, *operands)) is not None:
                    return [results] if isinstance(results, Tensor) else results
        return self._opaque(equation, site, operands, place)

    def _narrowed(self, site: Site, x: Tensor) -> Tensor | None:
        """Under x64, a Python number enters as f64, and would be left to XLA."""
        number = self.emit.number(x) if x.dtype is DType.f64 and site.dtype.is_float else None
        with np.errstate(over="ignore"):
            return None if number is None else self.emit.constant(number, site.dtype, site.shape)

    def _opaque(
        self, equation: Any, site: Site, operands: Sequence[Tensor], place: _Place
    ) -> Sequence[Tensor]:
        flow = control_flow(equation)
        if flow and all(map(values.has_tensors_alone, flow.jaxprs)):
            inside = _Place() if self._scopes_alone else place
            bodies = [
                _Importer(self._locate, self._scopes_alone).body(jaxpr, (), inside)
                for jaxpr in flow.jaxprs
            ]
            code = opaque.with_bodies(equation, flow, bodies)
        else:
            code = random_bits.unrolled(equation, opaque.equation_for(equation))
        if equation.effects:
            operands = [*operands, *self._last_effect]
            code = replace(code, shapes=tuple(t.shape for t in operands))
            types = [*site.types, (DType.boolean, ())]
            *results, last = self.emit.multi_op("OpaqueEffect", operands, types, equation=code)
            self._last_effect = [last]
            return results
        if code.primitive in opaque.ELEMENTWISE and _is_ordinary(site, operands):
            kind = "OpaqueElementwise"
            return [self.emit.elementwise(kind, *operands, dtype=site.dtype, equation=code)]
        return self.emit.multi_op("Opaque", operands, site.types, equation=code)


def _plain_form(closed: Any) -> Callable[..., Any] | None:
    """Newer versions of JAX take erf's slope from bit patterns, which no kernel or pass reads."""
    name = getattr(closed, "jaxpr", closed).debug_info.func_name
    if name == "exp_neg_sq" and locations.is_part_of_jax(closed):
        return lambda x: jax.lax.exp(-jax.lax.square(x))
    return None


def _is_ordinary(site: Site, operands: Sequence[Tensor]) -> bool:
    types = [*((t.dtype, t.shape) for t in operands), *site.types]
    return all(not dtype.is_foreign and 0 not in shape for dtype, shape in types)


def _only_readers(jaxpr: Any) -> dict[Any, Any]:
    """For each variable that is read once, and by an equation, that equation."""
    reads = [(x, e) for e in jaxpr.eqns for x in e.invars if not isinstance(x, core.Literal)]
    counts = Counter(variable for variable, _ in reads)
    counts.update(x for x in jaxpr.outvars if not isinstance(x, core.Literal))
    return {variable: equation for variable, equation in reads if counts[variable] == 1}
