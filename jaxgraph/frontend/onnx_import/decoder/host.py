"""What a decoder computes from the length of its past: masks, positions and shapes.

Exporters spell these in endless ways, and they are small. So the host computes them for each call
at their true sizes, in NumPy, and the compiled graph takes them as inputs.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from jaxgraph.frontend.onnx_import.functions import Opsets
from jaxgraph.frontend.onnx_import.scope import Call, Scope, Trace
from jaxgraph.frontend.onnx_import.values import Known
from jaxgraph.graph import GraphError
from jaxgraph.graph.mapped_files import require_unchanged
from jaxgraph.graph.templates import NoFixedCache

PROBES = 2, 3  # lengths of the past, at which it shows what grows. Neither empties or broadcasts
_EVEN = {"Add", "Sub", "Concat", "Gather", "Slice", "Reshape", "Squeeze", "Unsqueeze", "Identity"}
_TRACED_IF_LARGE = {"Tile", "Pad"}
_SMALL = 64  # elements of a constant that is known by its content


@dataclass(frozen=True, eq=False)
class Recipe:
    """One tensor. A leaf's `compute` takes the length of the past and a call's arrays."""

    compute: Callable[..., Any]
    operands: tuple["Recipe | None", ...]
    samples: tuple[Known, Known]  # at `PROBES`
    varies: bool = False  # with the length of the past
    reads_inputs: bool = False  # their values, and not only their shapes
    name: str = ""
    is_even: bool = False  # whether its elements are sure to grow evenly, as sums of sizes do

    @property
    def is_constant(self) -> bool:
        return not (self.varies or self.reads_inputs)


class Recipes:
    """Equal ones are one object, so that what each layer repeats is computed once."""

    def __init__(self, model: ir.Model, opsets: Opsets) -> None:
        self._scope = Scope(Trace(model, {}, {}), ChainMap(), opsets)  # which keeps no tracer alive
        self._made: dict[Hashable, Recipe] = {}
        # What a trace has taken for some sizes, which each call must bear out.
        self.assumed: dict[Recipe, Recipe] = {}

    def constant(self, x: Known) -> Recipe:
        key = (x.dtype, x.shape, x.tobytes()) if x.size <= _SMALL else id(x)
        return self._made.setdefault(key, Recipe(lambda *_: x, (), (x, x), is_even=True))

    def size(self, first: Known, second: Known) -> Recipe:
        """Numbers that grow evenly with the past, from their values at `PROBES`."""
        if np.array_equal(first, second):
            return self.constant(first)
        slope = second - first
        recipe = Recipe(
            lambda past, _: first + (past - PROBES[0]) * slope,
            (),
            (first, second),
            True,
            is_even=True,
        )
        return self._made.setdefault(
            ("size", first.shape, first.tobytes(), slope.tobytes()), recipe
        )

    def assume(self, recipe: Recipe, first: Known, second: Known) -> None:
        """That it grows evenly from these values at `PROBES`."""
        if not (recipe.is_even and all(map(np.array_equal, recipe.samples, (first, second)))):
            self.assumed[recipe] = self.size(first, second)

    def input(self, name: str, shape: Sequence[int], dtype: Any, axis: int | None) -> Recipe:
        """One that spans all positions along `axis` has only the new ones in its `shape`."""

        def sample(past: int) -> Known:
            sizes = [size + past * (n == axis) for n, size in enumerate(shape)]
            return np.full(sizes, axis is not None, dtype)

        samples = sample(PROBES[0]), sample(PROBES[1])
        recipe = Recipe(
            lambda _, arrays: arrays[name], (), samples, axis is not None, True, repr(name)
        )
        return self._made.setdefault(name, recipe)

    def results(self, node: ir.Node, operands: Sequence[Recipe | None]) -> list[Recipe]:
        attributes = [ir.to_proto(each).SerializeToString() for each in node.attributes.values()]
        key = node.op_identifier(), tuple(attributes), tuple(operands), len(node.outputs)
        if (key, 0) not in self._made:
            for n, recipe in enumerate(self._evaluated(node, tuple(operands))):
                self._made[key, n] = recipe
        return [self._made[key, n] for n in range(len(node.outputs))]

    def _function(self, node: ir.Node, sample: Sequence[Known | None]) -> Callable[..., Any]:
        """Our own op if it stays in NumPy, which is the quicker, and else ONNX's evaluator."""
        own = None if node.op_type in _TRACED_IF_LARGE else Call(self._scope, node).in_numpy()
        if own and isinstance(own(*sample), np.ndarray | np.generic):
            return lambda *operands: [own(*operands)]
        from onnx.reference import ReferenceEvaluator  # which is slow to import

        evaluator: Any = ReferenceEvaluator(ir.to_proto(node), dict(self._scope.opsets))
        return partial(evaluator.rt_nodes_[0].run)

    def _evaluated(self, node: ir.Node, operands: tuple[Recipe | None, ...]) -> list[Recipe]:
        given = [x for x in operands if x]
        samples = [[x.samples[n] if x else None for x in operands] for n in range(len(PROBES))]
        try:
            with np.errstate(all="ignore"):
                run = self._function(node, samples[0])
                probed = [run(*each) for each in samples]
        except Exception as error:  # ONNX's evaluator has no type of its own for them
            raise NoFixedCache(f"node {node.name!r} fails on a short past: {error}") from error
        pairs = [(np.asarray(x), np.asarray(y)) for x, y in zip(*probed, strict=True)]
        measures = node.op_type in ("Shape", "Size")
        varies = any(x.varies for x in given)
        reads_inputs = not measures and any(x.reads_inputs for x in given)
        # A size that stays the same must not depend on the others in its shape.
        picks = node.op_type in ("Gather", "Slice") and all(x.is_constant for x in given[1:])
        is_size = measures or (picks and (given[0].is_even or given[0].name.endswith("(Shape)")))
        terms = given if node.op_type in ("Add", "Sub", "Concat") else given[:1]
        is_even = node.op_type in _EVEN and all(x.is_even for x in terms)
        is_even = is_even and all(x in terms or x.is_constant for x in given)
        is_even = is_even or (node.op_type == "Shape" and not given[0].operands)

        def recipe(n: int) -> Recipe:
            if not (varies or reads_inputs):
                return self.constant(pairs[n][0])
            name = f"{node.name!r} ({node.op_type})"
            own = Recipe(
                lambda *xs: run(*xs)[n], operands, pairs[n], varies, reads_inputs, name, is_even
            )
            if not (is_size and np.array_equal(*pairs[n])):
                return own
            self.assume(own, *pairs[n])
            return self.constant(pairs[n][0])

        return [recipe(n) for n in range(len(pairs))]


def evaluator(
    wanted: Sequence[Recipe],
) -> Callable[[int, Mapping[str, Known]], Mapping[Any, Known]]:
    """From the length of the past and the arrays of a call, by name, to the value of each."""
    ordered: dict[Recipe, None] = {}
    stack = list(wanted)
    while stack:
        waiting = [x for x in stack[-1].operands if x and x not in ordered]
        stack += waiting
        if not waiting:
            ordered[stack.pop()] = None
    constants: dict[Recipe | None, Any] = {x: x.samples[0] for x in ordered if x.is_constant}
    steps, constants[None] = [x for x in ordered if not x.is_constant], None
    tables = [x for x in constants.values() if np.size(x) > _SMALL]  # which may lie in a file

    def evaluate(past: int, arrays: Mapping[str, Known]) -> Mapping[Any, Known]:
        require_unchanged(tables)
        values = dict(constants)
        with np.errstate(all="ignore"):
            for step in steps:
                arguments = [values[x] for x in step.operands] or [past, arrays]
                try:
                    values[step] = np.asarray(step.compute(*arguments))
                except Exception as error:
                    hint = f"check the inputs, and that the model takes more than {past} positions"
                    raise GraphError(f"node {step.name}: {error}", hint=hint) from error
        return values

    return evaluate
