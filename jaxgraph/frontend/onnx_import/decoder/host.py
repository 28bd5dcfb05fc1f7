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
from jaxgraph.graph.templates import NoFixedCache

PROBES = 2, 3  # lengths of the past, at which it shows what grows. Neither empties or broadcasts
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

    @property
    def is_constant(self) -> bool:
        return not (self.varies or self.reads_inputs)


class Recipes:
    """Equal ones are one object, so that what each layer repeats is computed once."""

    def __init__(self, model: ir.Model, opsets: Opsets) -> None:
        self._scope = Scope(Trace(model, {}, {}), ChainMap(), opsets)  # which keeps no tracer alive
        self._made: dict[Hashable, Recipe] = {}

    def constant(self, x: Known) -> Recipe:
        key = (x.dtype, x.shape, x.tobytes()) if x.size <= _SMALL else id(x)
        return self._made.setdefault(key, Recipe(lambda *_: x, (), (x, x)))

    def size(self, first: Known, second: Known) -> Recipe:
        """Numbers that grow evenly with the past, from their values at `PROBES`."""
        if np.array_equal(first, second):
            return self.constant(first)
        slope = second - first
        recipe = Recipe(
            lambda past, _: first + (past - PROBES[0]) * slope, (), (first, second), True
        )
        return self._made.setdefault(
            ("size", first.shape, first.tobytes(), slope.tobytes()), recipe
        )

    def input(self, name: str, shape: Sequence[int], dtype: Any, axis: int | None) -> Recipe:
        """One that spans all positions along `axis` has only the new ones in its `shape`."""

        def sample(past: int) -> Known:
            sizes = [size + past * (n == axis) for n, size in enumerate(shape)]
            return np.full(sizes, axis is not None, dtype)

        samples = sample(PROBES[0]), sample(PROBES[1])
        recipe = Recipe(lambda _, arrays: arrays[name], (), samples, axis is not None, True)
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
        own = Call(self._scope, node).in_numpy()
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
        # Picking one size out of a shape must not make it depend on the others.
        picks = node.op_type in ("Gather", "Slice") and all(x.is_constant for x in given[1:])
        picks_size = picks and not reads_inputs and given[0].samples[0].ndim == 1
        picks_size = picks_size and (not given[0].operands or given[0].name.endswith("(Shape)"))

        def recipe(n: int) -> Recipe:
            is_same = np.array_equal(*pairs[n])
            if not (varies or reads_inputs) or ((measures or picks_size) and is_same):
                return self.constant(pairs[n][0])
            name = f"{node.name!r} ({node.op_type})"
            return Recipe(lambda *xs: run(*xs)[n], operands, pairs[n], varies, reads_inputs, name)

        return [recipe(n) for n in range(len(pairs))]


def evaluator(wanted: Sequence[Recipe]) -> Callable[[int, Mapping[str, Known]], list[Known]]:
    """A function of the length of the past, and of a call's arrays by name."""
    ordered: dict[Recipe, None] = {}
    stack = list(wanted)
    while stack:
        waiting = [x for x in stack[-1].operands if x and x not in ordered]
        stack += waiting
        if not waiting:
            ordered[stack.pop()] = None
    constants: dict[Recipe | None, Any] = {x: x.samples[0] for x in ordered if x.is_constant}
    steps, constants[None] = [x for x in ordered if not x.is_constant], None

    def evaluate(past: int, arrays: Mapping[str, Known]) -> list[Known]:
        values = dict(constants)
        with np.errstate(all="ignore"):
            for step in steps:
                arguments = [values[x] for x in step.operands] or [past, arrays]
                try:
                    values[step] = np.asarray(step.compute(*arguments))
                except Exception as error:
                    hint = f"check the inputs, and that the model takes more than {past} positions"
                    raise GraphError(f"node {step.name}: {error}", hint=hint) from error
        return [values[x] for x in wanted]

    return evaluate
