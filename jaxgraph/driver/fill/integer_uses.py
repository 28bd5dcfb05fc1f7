"""Finds where a graph's integer inputs act as indices, or are compared with positions.

It reads the ops' jaxprs, so a user's op is understood as well as a built-in one. Each integer
value is followed as a linear form of inputs and positions, whatever its shape.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxgraph.graph import DType, Graph, Op
from jaxgraph.ops import traits_of
from jaxgraph.ops.jaxprs import evaluate, inner_jaxpr, jaxpr_of

# These keep the values of their first operand, or at least those that are in range.
_KEEP_FIRST = {
    *("convert_element_type", "round", "floor", "stop_gradient", "copy", "optimization_barrier"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "pad", "sort"),
    *("slice", "split", "unstack", "dynamic_slice", "gather", "reduce_max", "reduce_min", "abs"),
    "bitcast_convert_type",  # of an s64's words
}
_CHOICES = {"select_n", "clamp", "min", "max"}
_ORDERINGS = {"lt", "le", "gt", "ge"}
_SATURATING = 2**30  # a bound this large only guards against overflow


@dataclass(frozen=True)
class LinearForm:
    """A constant, plus multiples of inputs, plus positions that each run from 0 to a span."""

    constant: float = 0.0
    inputs: Mapping[int, float] = field(default_factory=dict)  # the factor on each, by tensor id
    spans: tuple[float, ...] = ()
    columns: tuple["LinearForm | None", ...] = ()  # the components, if it is an index vector

    @property
    def is_constant(self) -> bool:
        return not self.inputs and not self.spans

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that it is, without the inputs."""
        low, high = (sum(end(span, 0) for span in self.spans) for end in (min, max))
        return self.constant + low, self.constant + high

    def times(self, factor: float) -> "LinearForm":
        inputs = {i: own * factor for i, own in self.inputs.items() if factor}
        return LinearForm(self.constant * factor, inputs, tuple(s * factor for s in self.spans))

    def plus(self, other: "LinearForm") -> "LinearForm":
        ids = {**self.inputs, **other.inputs}
        sums = {i: self.inputs.get(i, 0) + other.inputs.get(i, 0) for i in ids}
        inputs = {i: factor for i, factor in sums.items() if factor}
        return LinearForm(self.constant + other.constant, inputs, self.spans + other.spans)


Forms = Sequence[LinearForm | None]  # None for a value that is no such form


@dataclass
class Uses:
    indices: list[tuple[LinearForm, int]] = field(default_factory=list)  # with the largest value
    thresholds: list[LinearForm] = field(default_factory=list)  # a mask depends on the sign of each


def find_uses(graph: Graph) -> Uses:
    forms: dict[int, LinearForm | None] = {
        t.id: LinearForm(inputs={t.id: 1.0})
        for t in graph.inputs
        if t.dtype.is_integer and any(_may_index(op) for op in graph.consumers[t.id])
    }
    reader = _Reader()
    for op in graph.ops if forms else ():
        operands = [forms.get(t.id) for t in op.inputs]
        counts = any(t.dtype in (DType.s32, DType.s64) for t in op.outputs)
        if _may_index(op) and (counts or any(operands)):
            results = reader.read(jaxpr_of(op, graph.fpmath), operands)
            forms.update(zip((t.id for t in op.outputs), results, strict=True))
    # Indexing tests an index against its bounds, which makes no mask.
    indices = [(index.inputs, index.spans) for index, _ in reader.uses.indices]
    masks = [form for form in reader.uses.thresholds if (form.inputs, form.spans) not in indices]
    return Uses(reader.uses.indices, masks)


class _Reader:
    def __init__(self) -> None:
        self.uses = Uses()

    def read(self, closed: Any, operands: Forms) -> Forms:
        return evaluate(closed, operands, lambda value, _: _known(value), self._results)

    def _results(self, equation: Any, operands: Forms) -> Forms:
        self._note_uses(equation, operands)
        name, params, count = equation.primitive.name, equation.params, len(equation.outvars)
        if name == "cond":
            return [self.read(branch, operands[1:]) for branch in params["branches"]][-1]
        if name == "while":
            skipped, own = params["cond_nconsts"], params["body_nconsts"]
            self.read(params["cond_jaxpr"], [*operands[:skipped], *operands[skipped + own :]])
            self.read(params["body_jaxpr"], operands[skipped:])
            return [None] * count
        body = inner_jaxpr(equation)
        if body and (len(body.invars), len(body.outvars)) == (len(operands), count):
            return self.read(body, operands)
        return [_result(equation, operands)] * count

    def _note_uses(self, equation: Any, operands: Forms) -> None:
        for index, largest in _indices(equation, operands):
            if index and index.inputs:
                self.uses.indices.append((index, largest))
        name = equation.primitive.name
        if name in (*_ORDERINGS, "eq", "ne") and (left := operands[0]) and (right := operands[1]):
            difference = left.plus(right.times(-1))
            if not (difference.inputs and difference.spans):
                return
            if name in _ORDERINGS:
                self.uses.thresholds.append(difference)
            else:  # one-hot: the inputs must reach each position
                low, high = difference.bounds
                self.uses.indices.append((LinearForm(high, difference.inputs), int(high - low)))


def _known(value: Any) -> LinearForm | None:
    """A constant, or a table of whole numbers such as `np.arange`."""
    array = np.asarray(value)
    if array.dtype.kind not in ("iuf" if array.size == 1 else "iu") or not array.size:
        return None
    low, high = float(array.min()), float(array.max())
    return LinearForm(low, spans=(high - low,) * (array.size > 1)) if np.isfinite(low) else None


def _indices(equation: Any, operands: Forms) -> list[tuple[LinearForm | None, int]]:
    """The operands that select a place, each with the largest value that is in range."""
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(atom.aval, "shape", ()) for atom in equation.invars]
    if name == "cond":
        return [(operands[0], len(params["branches"]) - 1)]
    if name in ("dynamic_slice", "dynamic_update_slice"):
        sizes = params["slice_sizes"] if name == "dynamic_slice" else shapes[1]
        starts = operands[len(operands) - len(sizes) :]
        return [(x, n - size) for x, n, size in zip(starts, shapes[0], sizes, strict=True)]
    if name == "gather":
        axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
    elif name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        windows = (shapes[2][axis] for axis in numbers.update_window_dims)
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        axes = numbers.scatter_dims_to_operand_dims
        sizes = [1 if axis in single else next(windows) for axis in range(len(shapes[0]))]
    else:
        return []
    vector = operands[1]
    columns = (
        vector.columns if vector and len(vector.columns) == len(axes) else [vector] * len(axes)
    )
    return [(x, shapes[0][axis] - sizes[axis]) for x, axis in zip(columns, axes, strict=True)]


def _result(equation: Any, operands: Forms) -> LinearForm | None:
    name, params = equation.primitive.name, equation.params
    if name == "iota":
        return LinearForm(spans=(params["shape"][params["dimension"]] - 1,))
    if name in _KEEP_FIRST:
        return operands[0]
    if name in _CHOICES:  # they wrap or clip what is out of range, and the first leaves it be
        choices = operands[1:] if name == "select_n" else operands
        return _most_telling(choices) if all(choices) else None
    if name in ("concatenate", "stack"):
        whole = _most_telling(operands)
        return whole and replace(whole, columns=tuple(operands))
    match name, operands:
        case "neg", [LinearForm() as x]:
            return x.times(-1)
        case "add" | "sub", [LinearForm() as x, LinearForm() as y]:
            return x.plus(y.times(1 if name == "add" else -1))
        case "mul", [LinearForm() as x, LinearForm() as y] if x.is_constant or y.is_constant:
            return y.times(x.constant) if x.is_constant else x.times(y.constant)
        case "div", [LinearForm() as x, LinearForm() as y] if y.is_constant and y.constant:
            return x.times(1 / y.constant)
    return None


def _most_telling(forms: Forms) -> LinearForm | None:
    """The first with inputs, or else the first with positions, or else the first."""
    ordinary = (x for x in forms if x and abs(x.constant) < _SATURATING)
    return max(ordinary, key=lambda x: 2 if x.inputs else bool(x.spans), default=None)


def _may_index(op: Op) -> bool:
    """Quantized values, zero points and seeds are integers of other sorts."""
    traits = traits_of(op)
    return not traits.is_quantization and "seed" not in traits.roles
