"""If, Loop and Scan, and the sequences and optionals that their bodies pass around.

What is known while tracing is decided then. The rest becomes JAX's control flow, and where that
cannot be, because shapes change from one iteration or branch to the next, its conditions join the
signature.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import Array, lax

from jaxgraph.frontend.onnx_import.ops.registry import Either, Ints, Node, ints, op, xp
from jaxgraph.frontend.onnx_import.ops.shapes import concat, parts_of
from jaxgraph.frontend.onnx_import.values import Known, NeedsValue, Value, lifted, numpy_type
from jaxgraph.graph import GraphError
from jaxgraph.ops.attributes import resolve_axis

_SHORT_LOOP = 8  # iterations, up to which a loop is unrolled so that a file can hold it
_MOST_UNROLLED = 10_000
_TRUE = np.array(True)


def _attempt(trace: Callable[[], list[Any]]) -> list[Any] | None:
    """None if JAX's control flow cannot hold it. A real fault shows again on the other way."""
    try:
        return trace()
    except NeedsValue:
        raise
    except (GraphError, TypeError, AttributeError):
        return None


class _Body:
    """A subgraph as a function of tracers, which also says whether a check in it failed."""

    def __init__(self, node: Node, graph: ir.Graph) -> None:
        self._node, self._graph = node, graph
        self.has_checks = False
        self.results: list[Value] = []  # of its last trace

    def __call__(self, failed: Array, *arguments: Any) -> tuple[Array, list[Array]]:
        with self._node.body() as failures:
            self.results = self._node.run(self._graph, list(map(Value.of, arguments)), "body")
        for failure in failures:
            failed, self.has_checks = failed | failure, True
        return failed, [value.traced for value in self.results]


def _guarded(node: Node, results: Sequence[Array], failed: Array, *bodies: _Body) -> list[Any]:
    """The results depend on the check, which would otherwise be dropped as unused."""
    if not any(body.has_checks for body in bodies):
        return list(results)
    is_sound = node.checked(failed.astype(np.int32), 0, 0, "an index in its body") == 0
    return [jnp.where(is_sound, x, jnp.zeros_like(x)) for x in results]


@op("If")
def if_op(condition: Value, *, then_branch: ir.Graph, else_branch: ir.Graph, node: Node) -> Any:
    def traced() -> list[Any]:
        yes, no = _Body(node, then_branch), _Body(node, else_branch)
        failed, results = lax.cond(condition.traced.reshape(()), yes, no, lifted(~_TRUE))
        return _guarded(node, results, failed, yes, no)

    is_open = condition.numbers is None and not node.is_input(condition)
    if is_open and (results := _attempt(traced)) is not None:
        return results
    holds = bool(node.known(condition).item())
    return node.run(then_branch if holds else else_branch, [], holds)


def _stacked(rows: Sequence[Sequence[Value]], declared: Sequence[ir.Value]) -> list[Either]:
    """The scan outputs of an unrolled loop."""
    if rows:
        columns = ([value.array for value in column] for column in zip(*rows, strict=True))
        return [xp(*column).stack(column) for column in columns]
    shapes = ([n if isinstance(n, int) else 0 for n in x.shape or ()] for x in declared)
    pairs = zip(shapes, declared, strict=True)
    return [np.zeros((0, *shape), numpy_type(x.dtype or 1)) for shape, x in pairs]


@op("Loop")
def loop(
    limit: Value | None = None,
    condition: Value | None = None,
    *initial: Value | None,
    body: ir.Graph,
    node: Node,
) -> list[Any]:
    carried = len(body.inputs) - 2
    initial = (*initial, *[None] * (carried - len(initial)))
    if not limit and not condition:
        raise GraphError("it has neither a trip count nor a condition, so it never ends")

    def unrolled(asks: bool) -> list[Any] | None:
        goes_on, state, rows = condition or Value(_TRUE), list(initial), list[Any]()
        for n in range(int(node.known(limit).item())) if limit else itertools.count():
            if goes_on.numbers is None and not asks:
                return None
            if not node.known(goes_on).item():
                break
            if n == _MOST_UNROLLED:
                raise GraphError(f"it must be unrolled, but has over {_MOST_UNROLLED} iterations")
            again, *results = node.run(body, [Value(np.array(n)), Value(_TRUE), *state], n)
            goes_on, state = again if condition else goes_on, results[:carried]
            rows.append(results[carried:])
        return [*state, *_stacked(rows, body.outputs[1 + carried :])]

    is_short = limit and limit.number is not None and limit.number <= _SHORT_LOOP
    results = unrolled(asks=False) if is_short else None
    if results is None:
        results = _attempt(lambda: _traced_loop(node, _Body(node, body), limit, condition, initial))
    return results or unrolled(asks=True) or []


def _traced_loop(
    node: Node, body: _Body, limit: Value | None, condition: Value | None, initial: Sequence[Any]
) -> list[Any]:
    """Scan outputs need the number of iterations, which a first loop finds if it must."""
    end = limit.traced.reshape(()) if limit else np.iinfo(np.int64).max
    first = condition.traced.reshape(()) if condition else lifted(_TRUE)
    start = lifted(np.array(0)), first, lifted(~_TRUE), [value.traced for value in initial]

    def step(carry: Any, _: None = None) -> tuple[Any, list[Array]]:
        n, goes_on, failed, state = carry
        failed, (again, *results) = body(failed, n, _TRUE, *state)
        goes_on = again.reshape(()) if condition else goes_on
        return (n + 1, goes_on, failed, results[: len(state)]), results[len(state) :]

    count, _, failed, state = lax.while_loop(
        lambda carry: (carry[0] < end) & carry[1], lambda carry: step(carry)[0], start
    )
    rows: list[Array] = []
    if len(body.results) > 1 + len(initial):
        never_breaks = not condition or (condition.number and body.results[0].number)
        length = max(int(node.known(limit if limit and never_breaks else count, "count").item()), 0)
        (_, _, failed, state), rows = lax.scan(step, start, length=length)
    return _guarded(node, [*state, *rows], failed, body)


@op("Scan")
def scan(
    *operands: Value,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    node: Node,
) -> list[Any]:
    if node.version < 9:
        raise GraphError("its form before opset 9 is not supported")
    carried = len(operands) - num_scan_inputs
    xs = []
    for x, axis, backwards in _with_options(
        operands[carried:], scan_input_axes, scan_input_directions
    ):
        rows = jnp.moveaxis(x.traced, axis, 0)
        xs.append(lax.rev(rows, [0]) if backwards else rows)
    if len({len(x) for x in xs}) != 1:
        raise GraphError("its scan inputs must have one length")

    def traced() -> list[Any]:
        function = _Body(node, body)

        def step(carry: Any, rows: list[Array]) -> tuple[Any, list[Array]]:
            failed, results = function(carry[0], *carry[1], *rows)
            return (failed, results[:carried]), results[carried:]

        start = lifted(~_TRUE), [value.traced for value in operands[:carried]]
        (failed, state), ys = lax.scan(step, start, xs)
        return _guarded(node, [*state, *ys], failed, function)

    def unrolled() -> list[Any]:
        state, rows = list(operands[:carried]), []
        for n in range(len(xs[0])):
            results = node.run(body, [*state, *(Value.of(x[n]) for x in xs)], n)
            state = results[:carried]
            rows.append(results[carried:])
        return [*state, *_stacked(rows, body.outputs[carried:])]

    results = _attempt(traced) or unrolled()
    ys = _with_options(results[carried:], scan_output_axes, scan_output_directions)
    return [
        *results[:carried],
        *(jnp.moveaxis(lax.rev(y, [0]) if backwards else y, 0, axis) for y, axis, backwards in ys),
    ]


def _with_options(items: Sequence[Any], *options: Ints) -> list[tuple[Any, ...]]:
    return list(zip(items, *(each or [0] * len(items) for each in options), strict=True))


def _items(sequence: Value) -> list[Value]:
    if sequence.items is None:
        raise GraphError("it got a tensor in the place of a sequence")
    return list(sequence.items)


@op("SequenceConstruct", "SequenceEmpty")
def sequence_construct(*items: Value, dtype: int = 0) -> Value:
    return Value(items=items)


@op("SequenceLength")
def sequence_length(sequence: Value) -> Known:
    return np.array(len(_items(sequence)), np.int64)


@op("SequenceAt")
def sequence_at(sequence: Value, position: Known, *, node: Node) -> Value:
    items = _items(sequence)
    return items[int(node.checked(position, -len(items), len(items) - 1).item())]


@op("SequenceInsert")
def sequence_insert(
    sequence: Value, item: Value, position: Known | None = None, *, node: Node
) -> Value:
    items = _items(sequence)
    size = len(items)
    items.insert(size if position is None else node.checked(position, -size, size).item(), item)
    return Value(items=tuple(items))


@op("SequenceErase")
def sequence_erase(sequence: Value, position: Known | None = None, *, node: Node) -> Value:
    items = _items(sequence)
    del items[
        -1 if position is None else node.checked(position, -len(items), len(items) - 1).item()
    ]
    return Value(items=tuple(items))


@op("SplitToSequence", folds=True)
def split_to_sequence(
    x: Either, split: Known | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    axis = resolve_axis(axis, x.ndim)
    if split is None or not split.ndim:
        size = 1 if split is None else int(split)
        sizes = [min(size, x.shape[axis] - start) for start in range(0, x.shape[axis], size)]
    else:
        sizes = ints(split)
    parts = parts_of(x, axis, sizes)
    squeezes = split is None and not keepdims
    return Value(items=tuple(Value.of(y.squeeze(axis) if squeezes else y) for y in parts))


@op("ConcatFromSequence")
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Either:
    items = _items(sequence)
    folds = all(x.numbers is not None and x.is_small for x in items)
    parts = [x.array if folds else x.traced for x in items]
    return concat(*(xp(x).expand_dims(x, axis) if new_axis else x for x in parts), axis=axis)


@op("Optional", "OptionalGetElement")
def optional(x: Value | None = None, *, type: object = None, node: Node) -> list[Value | None]:
    if x is None and node.proto.op_type == "OptionalGetElement":
        raise GraphError("the optional is empty")
    return [x]


@op("OptionalHasElement")
def optional_has_element(x: Value | None = None) -> Known:
    return np.array(x is not None)
