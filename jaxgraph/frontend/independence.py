"""Prove from the ops' jaxprs that no sample of a batch can affect another.

Each op is traced at batches of 2 and 3. An array's batch axis is the one whose size differs, and
every primitive must carry it through untouched. So a user's op is judged like any other.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jaxgraph.graph import Graph, GraphError
from jaxgraph.graph.errors import blame
from jaxgraph.ops.jaxprs import inner_jaxpr, is_call, jaxpr_of

BatchAxes = Sequence[int | None]  # the batch axis of each operand, and then of the first result
AxisRule = Callable[[Any, BatchAxes], bool]  # whether an equation leaves those axes alone

# These cannot move an element along an axis that they keep.
_AXIS_BLIND = frozenset(
    """abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh
    bitcast_convert_type broadcast_in_dim cbrt ceil clamp convert_element_type copy copy_p cos cosh
    digamma div dot_general eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le
    lgamma log log1p logistic lt max min mul ne neg nextafter not optimization_barrier or pow
    reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod reduce_sum rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    squeeze stack stop_gradient sub tan tanh top_k transpose xor""".split()  # noqa: SIM905
)


def require_independent(two: Graph, three: Graph) -> None:
    """The two are one graph, at batches of 2 and 3."""
    _require_alike(two, three)
    seen = set()
    for small, large in zip(two.ops, three.ops, strict=True):
        types = [t.type for op in (small, large) for t in (*op.inputs, *op.outputs)]
        key = repr((small.kind, small.attrs, types, [t.order for t in small.outputs]))
        if small.inputs != large.inputs and key not in seen:
            seen.add(key)
            with blame(op=small):
                _compare(jaxpr_of(small, two.fpmath), jaxpr_of(large, two.fpmath))


def _require_alike(two: Graph, three: Graph) -> None:
    """A model is traced for each size, and may compute anything from that."""
    wiring = [[(op.kind, [t.id for t in op.inputs]) for op in x.ops] for x in (two, three)]
    if two.is_probe or wiring[0] != wiring[1] or two.values.keys() != three.values.keys():
        raise _mixes("its ops depend on the batch size, or on its inputs' values")
    if not all(x is three.values[i] or _same(x, three.values[i]) for i, x in two.values.items()):
        raise _mixes("its constants depend on the batch size")
    for small, large in zip(two.ops, three.ops, strict=True):
        attrs = [repr({**op.attrs, "shape": ()}) for op in (small, large)]
        if small.inputs == large.inputs and attrs[0] != attrs[1]:
            with blame(op=small):
                raise _mixes("its arithmetic depends on the batch size")


def _compare(two: Any, three: Any) -> None:
    constants = zip(getattr(two, "consts", ()), getattr(three, "consts", ()), strict=False)
    if not all(_same(a, b) for a, b in constants):
        raise _mixes("its arithmetic depends on the batch size")
    for small, large in zip(two.eqns, three.eqns, strict=False):
        name = small.primitive.name
        if name != large.primitive.name or len(two.eqns) != len(three.eqns):
            raise _mixes("it computes differently at different batch sizes")
        if is_call(small):
            _compare(inner_jaxpr(small), inner_jaxpr(large))
        else:
            _compare_equations(small, large)


def _compare_equations(small: Any, large: Any) -> None:
    name, operands = small.primitive.name, list(zip(small.invars, large.invars, strict=False))
    axes = [_batch_axis(a, b) for a, b in operands]
    results = [_batch_axis(a, b) for a, b in zip(small.outvars, large.outvars, strict=False)]
    if any(isinstance(a, core.Literal) and not _same(a.val, b.val) for a, b in operands):
        raise _mixes("its arithmetic depends on the batch size")
    if all(axis is None for axis in axes):
        return
    if None in results:
        raise _mixes(f"its {name} runs across them")
    if name in _AXIS_BLIND:
        return
    if name not in _RULES:
        raise GraphError(f"it may mix the samples of a batch: jaxgraph cannot see through {name}")
    if not all(_RULES[name](equation, [*axes, results[0]]) for equation in (small, large)):
        raise _mixes(f"its {name} runs across them")


def _batch_axis(small: Any, large: Any) -> int | None:
    sizes = list(zip(small.aval.shape, large.aval.shape, strict=False))
    changed = [axis for axis, (a, b) in enumerate(sizes) if a != b]
    if len(changed) > 1:
        raise _mixes("it pairs each with every other")
    if any(3 * sizes[axis][0] != 2 * sizes[axis][1] for axis in changed):
        raise _mixes("it resizes the axis that holds them")
    return changed[0] if changed else None


def _same(a: Any, b: Any) -> bool:
    return np.shape(a) == np.shape(b) and np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _mixes(how: str) -> GraphError:
    return GraphError(
        f"it mixes the samples of a batch: {how}",
        hint="padding would change the result; without max_batch, each size is compiled exactly",
    )


def _not_along(parameter: str) -> AxisRule:
    return lambda eqn, axes: set(np.ravel(eqn.params[parameter])).isdisjoint(axes)


def _neutral(**entries: Any) -> AxisRule:
    """These parameters list something for each axis, and must have this for the batch."""
    return lambda eqn, axes: all(
        not eqn.params.get(name) or eqn.params[name][axis] == entry
        for name, entry in entries.items()
        for axis in axes
        if axis is not None
    )


def _reshape(eqn: Any, axes: BatchAxes) -> bool:
    """The batch stays the outermost factor of its axis, if as many elements lie before it."""
    source, target = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    fits = math.prod(source[: axes[0]]) == math.prod(target[: axes[-1]])
    return fits and eqn.params.get("dimensions") is None


def _convolution(eqn: Any, axes: BatchAxes) -> bool:
    batch = eqn.params["dimension_numbers"].lhs_spec[0]
    return list(axes[:2]) == [batch, None] and eqn.params["batch_group_count"] == 1


def _gather(eqn: Any, axes: BatchAxes) -> bool:
    """Each sample is taken whole, or else each looks up its own entries in a shared table."""
    operand, indices, _ = axes
    if operand is None:
        return True
    whole = eqn.params["slice_sizes"][operand] == eqn.invars[0].aval.shape[operand]
    batching = eqn.params["dimension_numbers"].operand_batching_dims
    return operand in batching or (whole and indices is None)


def _slice(eqn: Any, axes: BatchAxes) -> bool:
    return bool(eqn.outvars[0].aval.shape[axes[0]] == eqn.invars[0].aval.shape[axes[0]])


_WINDOW = _neutral(
    window_dimensions=1, window_strides=1, padding=(0, 0), base_dilation=1, window_dilation=1
)
_RULES: Mapping[str, AxisRule] = {
    "concatenate": _not_along("dimension"),
    "conv_general_dilated": _convolution,
    "dynamic_slice": _slice,
    "gather": _gather,
    "pad": _neutral(padding_config=(0, 0, 0)),
    "reshape": _reshape,
    "rev": _not_along("dimensions"),
    "select_and_scatter_add": _WINDOW,
    "slice": _slice,
    "sort": _not_along("dimension"),
    **dict.fromkeys(("reduce_window_max", "reduce_window_min", "reduce_window_sum"), _WINDOW),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), _not_along("axis")),
    "split": _not_along("axis"),
}
