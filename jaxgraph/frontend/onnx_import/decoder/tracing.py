"""Run a decoder's nodes on caches of a fixed size, whose live length is data.

A tensor that spans all positions has that size too, and holds anything beyond the live length.
Only the ops listed here may touch one, as only they are known to keep that part from the result.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from jax import lax

from jaxgraph.frontend.jax_import.graph_ops import named_input
from jaxgraph.frontend.onnx_import import functions
from jaxgraph.frontend.onnx_import.decoder.host import PROBES, Recipe, Recipes
from jaxgraph.frontend.onnx_import.ops.attention import split_heads, within
from jaxgraph.frontend.onnx_import.ops.registry import RUNTIME
from jaxgraph.frontend.onnx_import.scope import Scope, needed, read_by
from jaxgraph.frontend.onnx_import.values import Value
from jaxgraph.graph.templates import NoFixedCache

LENGTH = "jaxgraph:length"
_ATTENTION, _GROUPED = ("", "Attention"), (RUNTIME, "GroupQueryAttention")
_MULTI_HEAD = RUNTIME, "MultiHeadAttention"
PAST_INPUTS = {_ATTENTION: 4, _GROUPED: 3, _MULTI_HEAD: 6}  # the keys', before the values'
# A probability of 0 stays finite through these.
_KEEPING = {"Cast", "CastLike", "Where", "Reshape", "Transpose", "Dropout"}
# Each position comes from the same position, if the result still has that axis.
_BY_POSITION = {
    *_KEEPING,
    *("Expand", "Tile", "Squeeze", "Unsqueeze", "Gather", "Slice", "MatMul", "Softmax"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Tanh", "IsNaN", "IsInf"),
    *("Not", "And", "Or", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}

Operands = list[Value | None]


class HostInput(NamedTuple):
    recipe: Recipe
    axis: int | None  # that spans all positions


class FixedCaches:
    """One trace. `caches` and `spanning` have the growing axis of some inputs, by name."""

    def __init__(self, caches: Mapping[str, int], spanning: Mapping[str, int], room: int) -> None:
        self._caches, self._spanning, self._room = caches, spanning, room
        self.added, self.appends_only = 0, True
        self.host_inputs: dict[str, HostInput] = {}
        self.read_on_host: set[str] = set()  # of the model's inputs
        self._on_host: dict[ir.Value, Recipe | None] = {}
        self._entered: dict[Recipe, Value] = {}
        self._pasts: dict[Value | None, int] = {}  # with their axes
        self._spans: set[Value | None] = set()
        self._presents: set[Value | None] = set()
        self._probabilities: set[Value | None] = set()

    def run(self, scope: Scope, graph: ir.Graph) -> tuple[dict[str, Value], dict[str, Value]]:
        """In the place of `run_until_asked`. It asks for nothing."""
        self._scope, self.recipes = scope, Recipes(scope.trace.model, scope.opsets)
        self._length = named_input(LENGTH, (), np.dtype(np.int32))
        for port in (x for x in graph.inputs if x.name in self._caches):
            self._pasts[scope.read(port)] = self._caches[port.name or ""]
        for port in (x for x in graph.inputs if x.name in self._spanning):
            self._recipe(port)
        for node in needed(list(graph), graph.outputs):
            self._run(node)
        for output in graph.outputs:
            scope.values[output] = value = self._operand(output)
            if value in self._pasts or (value in self._spans and value not in self._presents):
                raise NoFixedCache(f"output {output.name!r} spans all positions")
        return {}, {}

    def _run(self, node: ir.Node) -> None:
        scope, read = self._scope, list(read_by(node))
        varies = any(self._varying(x) for x in read)
        values = [scope.values.get(x) if x else None for x in read]
        if not (varies or any(x in self._spans or x in self._pasts for x in values)):
            scope.step(node)
            return
        if any(functions.subgraphs([node])) or node.op_identifier() in scope.trace.model.functions:
            raise _unknown(node)
        if not varies and node.op_type == "Shape":
            self._keep(node, [self._shape(node, values[0])])
        elif varies and (recipes := self._results_on_host(node)):
            self._keep(node, recipes)
        else:
            cuts_span = node.op_type == "Slice" and values[0] in self._spans
            place = 1 if node.op_type in ("Reshape", "Expand") else 2 if cuts_span else None
            operands = [self._operand(x, n == place) for n, x in enumerate(node.inputs)]
            scope.values.update(zip(node.outputs, self._results(node, operands), strict=False))

    def _varying(self, x: ir.Value | None) -> Recipe | None:
        recipe = self._on_host.get(x) if x else None
        return recipe if recipe and recipe.varies else None

    def _keep(self, node: ir.Node, recipes: Sequence[Recipe]) -> None:
        for output, recipe in zip(node.outputs, recipes, strict=True):
            self._on_host[output] = recipe
            if recipe.is_constant:
                self._scope.values[output] = Value(recipe.samples[0], key=output.name or "")

    def _shape(self, node: ir.Node, x: Value | None) -> Recipe:
        assert x
        is_past = x in self._pasts
        axis = self._pasts[x] if is_past else self._axis(node, x)
        shapes = np.array([x.shape] * len(PROBES), np.int64)
        shapes[:, axis] = np.add(PROBES, 0 if is_past else self.added)
        first, second = shapes[:, node.attributes.get_int("start") : node.attributes.get_int("end")]
        return self.recipes.size(first, second)

    def _results_on_host(self, node: ir.Node) -> list[Recipe]:
        """Empty if an operand is none of the host's."""
        operands = []
        for x in node.inputs:
            operands.append(self._recipe(x) if x and x.name else None)
            if x and x.name and not operands[-1]:
                return []
        is_plain = not (functions.domain_of(node) or any(functions.subgraphs([node])))
        return self.recipes.results(node, operands) if is_plain else []

    def _recipe(self, x: ir.Value) -> Recipe | None:
        """The host takes constants and integers, but no floats that follow from the tokens."""
        if x not in self._on_host:
            value, node, name = self._scope.read(x), x.producer(), x.name or ""
            self._on_host[x] = None
            if not value or value.items is not None or value in self._spans or value in self._pasts:
                return None
            if value.numbers is not None:
                self._on_host[x] = self.recipes.constant(value.numbers)
            elif node is None and (name in self._spanning or value.dtype.kind in "ib"):
                self.read_on_host.add(name)
                axis = self._spanning.get(name)
                self._on_host[x] = self.recipes.input(name, value.shape, value.dtype, axis)
            elif node and (value.dtype.kind in "ib" or not self._follows_inputs(x)):
                results = self._results_on_host(node)
                self._on_host[x] = results[x.index() or 0] if results else None
        return self._on_host[x]

    def _follows_inputs(self, x: ir.Value) -> bool:
        """Whether the values of a call's inputs reach it."""
        waiting, seen = [x], {x}
        while waiting:
            value = self._scope.values.get(each := waiting.pop())
            if value is None or (value.numbers is None and each.producer() is None):
                return True
            if value.numbers is None and (node := each.producer()):
                further = {y for y in read_by(node) if y and y.name} - seen
                seen |= further
                waiting += further
        return False

    def _operand(self, x: ir.Value | None, is_size: bool = False) -> Value | None:
        """What the host computes comes as an input, or as the numbers for a full cache."""
        if not (
            recipe := self._varying(x) if x in self._scope.values else x and self._on_host.get(x)
        ):
            return self._scope.read(x)
        first, second = recipe.samples
        if is_size and not recipe.reads_inputs and first.shape == second.shape:
            self.recipes.assume(recipe, first, second)
            return Value(self._when_full(first, second))
        if recipe not in self._entered:
            shapes = [np.array(sample.shape, int) for sample in recipe.samples]
            if first.ndim != second.ndim or len(axes := np.flatnonzero(shapes[0] != shapes[1])) > 1:
                raise NoFixedCache(f"the result of {recipe.name} grows along several axes")
            name, shape = f"jaxgraph:host:{len(self._entered)}", self._when_full(*shapes).tolist()
            self.host_inputs[name] = HostInput(recipe, int(axes[0]) if len(axes) else None)
            self._entered[recipe] = Value(
                tracer=named_input(name, tuple(shape), first.dtype), key=name
            )
            if len(axes):
                self._spans.add(self._entered[recipe])
        return self._entered[recipe]

    def _when_full(self, first: Any, second: Any) -> Any:
        """Sizes at `PROBES`, each of which must be fixed or the number of all positions."""
        grows = first != second
        if (second - first)[grows].tolist() != [1] * int(grows.sum()):
            raise NoFixedCache("a size grows faster than the cache")
        for size in first[grows]:
            self._note_added(int(size) - PROBES[0])
        return np.where(grows, self._room, first).astype(first.dtype)

    def _note_added(self, count: int) -> None:
        if count < 1 or self.added not in (0, count) or count >= self._room:
            raise NoFixedCache(f"some sizes grow by {count} in a call, and others by {self.added}")
        self.added = count

    def _axis(self, node: ir.Node, x: Value | None) -> int:
        if not x or x.shape.count(self._room) != 1:
            raise _unknown(node)
        return x.shape.index(self._room)

    def _results(self, node: ir.Node, operands: Operands) -> Operands:
        kind = functions.domain_of(node), node.op_type
        if kind in PAST_INPUTS:
            return self._attention(node, kind, operands)
        if node.op_type == "Concat" and len(operands) == 2 and operands[0] in self._pasts:
            return [self._extended(node, *operands)]
        if is_copy(node):
            return operands
        spans = [x for x in operands if x in self._spans]
        sizes = operands[1] if node.op_type == "Expand" else None
        spreads = bool(sizes and sizes.numbers is not None and self._room in sizes.numbers)
        if any(x in self._pasts for x in operands):
            raise _unknown(node)
        if not (spans or spreads):
            return self._call(node, operands)
        is_alike = all(x in spans or self._room not in x.shape for x in operands if x)
        if kind[0] or node.op_type not in _BY_POSITION or not is_alike:
            raise _unknown(node)
        axes, first = [self._axis(node, x) for x in spans], operands[0]
        assert first
        if node.op_type == "MatMul" and first.shape[-1] == self._room:
            return self._mixed(node, *operands)
        if node.op_type == "Softmax":
            axis = node.attributes.get_int("axis", -1 if self._scope.opsets[""] >= 13 else 1)
            if {axis % len(first.shape), axes[0]} != {len(first.shape) - 1}:
                raise _unknown(node)
            operands = [self._live(first, -1, -np.inf)]
        if node.op_type in ("Gather", "Slice") and not _keeps_order(node, operands, spans):
            raise _unknown(node)
        results = self._call(node, operands)
        assert results[0]
        axis, shape = self._axis(node, results[0]), results[0].shape
        if node.op_type == "Reshape" and math.prod(shape[:axis]) != math.prod(
            first.shape[: axes[0]]
        ):
            raise _unknown(node)
        self._spans.update(x for x in results if x)
        data = [x for x in operands[node.op_type == "Where" :] if x in self._spans]
        keeps = node.op_type in _KEEPING and data and self._probabilities.issuperset(data)
        if node.op_type == "Softmax" or keeps:
            self._probabilities.add(results[0])
        return results

    def _extended(self, node: ir.Node, past: Value | None, new: Value | None) -> Value:
        assert past and new
        axis = self._pasts[past]
        fits = np.delete(past.shape, axis).tolist() == np.delete(new.shape, axis).tolist()
        if not fits or past.dtype != new.dtype or new in self._spans or new in self._pasts:
            raise _unknown(node)
        self._note_added(new.shape[axis])
        whole = lax.dynamic_update_slice_in_dim(
            past.traced, new.traced, self._length, axis, allow_negative_indices=False
        )
        present = Value(tracer=whole)
        self._spans.add(present)
        self._presents.add(present)
        return present

    def _live(self, x: Value, axis: int, filler: float) -> Value:
        return Value(tracer=within(x.traced, axis, self._length + np.int32(self.added), filler))

    def _mixed(self, node: ir.Node, weights: Value | None, values: Value | None) -> Operands:
        """A sum over the positions."""
        if not (weights and values) or self._axis(node, values) != len(values.shape) - 2:
            raise _unknown(node)
        if weights not in self._probabilities:
            weights = self._live(weights, -1, 0)
        return self._call(node, [weights, self._live(values, -2, 0)])

    def _attention(self, node: ir.Node, kind: tuple[str, str], operands: Operands) -> Operands:
        """Both of the others become ONNX's Attention with a number of live keys."""
        operands, place = [*operands, *[None] * 10], PAST_INPUTS[kind]
        (q, k, v), pasts = operands[:3], operands[place : place + 2]
        has_past, attributes = all(x in self._pasts for x in pasts), dict(node.attributes)
        if not q or q in self._spans or (has_past and (k in self._spans or v in self._spans)):
            raise _unknown(node)
        if kind == _GROUPED and has_past:
            self._note_added(q.shape[1])
            self.appends_only = False  # it writes where an input says
            if not (node.inputs[6] and (total := self._recipe(node.inputs[6]))):
                raise _unknown(node)
            like = total.samples[0]
            self.recipes.assume(total, *(np.full_like(like, n + self.added) for n in PROBES))
            operands[6] = Value(np.full_like(like, self._room))
            results = self._call(node, operands[: len(node.inputs)])
            self._spans.update(results[1:3])
            self._presents.update(results[1:3])
            return results
        mask = operands[3]
        if kind == _MULTI_HEAD and has_past and not any([*operands[3:5], *operands[8:]]):
            heads, mask = attributes.pop("num_heads").value, operands[5]
            causal = attributes.pop("unidirectional", ir.AttrInt64("", 0)).value
            attributes.pop("mask_filter_value", None)
            numbers = {"q_num_heads": heads, "kv_num_heads": heads, "is_causal": causal}
            attributes |= {name: ir.AttrInt64(name, number) for name, number in numbers.items()}
        elif kind != _ATTENTION or operands[6]:
            raise _unknown(node)
        if has_past and k and v:
            k, v = (
                self._extended(node, x, _by_heads(y, x)) for x, y in zip(pasts, (k, v), strict=True)
            )
        else:  # the first query then has position 0, and not the length of the past
            names = {"is_causal": 0, "left_window_size": -1, "right_window_size": -1}
            is_banded = any(node.attributes.get_int(name, n) != n for name, n in names.items())
            if is_banded or any(pasts) or not self._spans.issuperset([k, v]):
                raise _unknown(node)
        if (mask and mask not in self._spans) or any(x.index() == 3 for x in _used(node)):
            raise _unknown(node)
        counts = Value(tracer=lax.broadcast(self._length + np.int32(self.added), q.shape[:1]))
        plain = ir.Node("", "Attention", [], attributes, num_outputs=1, name=node.name)
        return [self._call(plain, [q, k, v, mask, None, None, counts])[0], k, v]

    def _call(self, node: ir.Node, operands: Operands) -> Operands:
        """A copy of `node` on other operands."""
        inputs = [ir.val(f"{node.name}:{n}") if x else None for n, x in enumerate(operands)]
        outputs = [ir.val(x.name or f"{node.name}:result") for x in node.outputs]
        twin = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            node.attributes.values(),
            outputs=outputs,
            name=node.name,
        )
        given = {x: value for x, value in zip(inputs, operands, strict=True) if x}
        scope = replace(self._scope, values=self._scope.values.new_child(given))
        scope.step(twin)
        return [scope.values.get(x) for x in outputs]


def is_copy(node: ir.Node) -> bool:
    return node.op_type in ("Identity", "Concat") and len(node.inputs) == 1


def _used(node: ir.Node) -> list[ir.Value]:
    return [x for x in node.outputs if x.uses() or x.is_graph_output()]


def _by_heads(x: Value, past: Value | None) -> Value:
    assert past
    return Value(tracer=split_heads(x.traced, past.shape[1]))


def _keeps_order(node: ir.Node, operands: Operands, spans: Operands) -> bool:
    """Whether a Gather or a Slice that leaves an axis its size also leaves it as it is."""
    steps = operands[4] if node.op_type == "Slice" and len(operands) > 4 else None
    is_forward = not steps or (steps.numbers is not None and bool((steps.numbers > 0).all()))
    return is_forward and spans == operands[:1]


def _unknown(node: ir.Node) -> NoFixedCache:
    return NoFixedCache(f"node {node.name!r} ({node.op_type}) needs the true length of the past")
