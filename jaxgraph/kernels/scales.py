"""Make data of static scales and zero points, so that equal layers can share their kernels.

As attributes they become part of the code, and each layer of a quantised model has its own. Only
the planner sees the graph that is made here. Its steps come back with the graph's own ops.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.graph import DType, Graph, Op, Tensor, dense_strides
from jaxgraph.graph.editing import fresh_ids
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of
from jaxgraph.ops.constants import constant_text, constant_value

_BYTES = (DType.u8, DType.s8)


@dataclass(frozen=True, eq=False)
class _Numbers:
    """A step's `lower`, which gives them."""

    array: np.ndarray[Any, Any]

    def __call__(self) -> list[jax.Array]:
        return [jnp.asarray(self.array)]

    def on_host(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        results[0][...] = self.array


def has_equal_quantized_layers(graph: Graph) -> bool:
    def is_quantized(op: Op) -> bool:
        source = graph.producers.get(op.inputs[1].id)
        return bool(source and traits_of(source).has_static_scales)

    products = (op for op in graph.ops if traits_of(op).product and len(op.inputs) > 1)
    shapes = Counter(tuple(t.shape for t in op.inputs) for op in products if is_quantized(op))
    return max(shapes.values(), default=0) > 1


class ScalesAsData:
    """New tensors have ids below `lowest_id`, as temporaries do."""

    def __init__(self, graph: Graph, constants: Container[int], lowest_id: int) -> None:
        self._original, self._constants = graph, constants
        self._op_ids, self._tensor_ids = fresh_ids(graph)[0], itertools.count(lowest_id - 1, -1)
        self.steps: list[Step] = []  # that make the new tensors
        self.literals: list[Op] = []  # the new ops, for numbers that shape the code
        self._made: dict[str, Tensor] = {}
        self._ops: list[Op] = []
        self._folded: list[Tensor] = []
        for op in graph.ops:
            self._add(op)
        inputs = (*graph.inputs, *self._folded, *self._made.values())
        self.graph = replace(graph, ops=tuple(self._ops), inputs=inputs)

    @property
    def new_tensors(self) -> list[Tensor]:
        return [step.outputs[0] for step in self.steps]

    def restored(self, steps: Iterable[Step]) -> list[Step]:
        own = {op.id: op for op in self._original.ops}
        return [replace(x, ops=tuple(own[op.id] for op in x.ops if op.id in own)) for x in steps]

    def _add(self, op: Op) -> None:
        traits = traits_of(op)
        if traits.has_static_scales and traits.built_in:
            if op.inputs[0].dtype is DType.s32 and op.outputs[0].id in self._constants:
                self._folded += op.outputs  # a bias, which kernels read once it is folded
                return
            op = self._dynamic(op)
        elif op.kind == "Divide":
            op = self._with_divisor_as_data(op)
        self._ops.append(op)

    def _dynamic(self, op: Op) -> Op:
        codes = (op.outputs if op.kind == "Quantize" else op.inputs)[0]
        if codes.dtype not in _BYTES:
            return op
        zeros, limits = np.array(op.attrs["zps"] or [0]), np.iinfo(codes.dtype.numpy)
        if zeros.min() < limits.min or zeros.max() > limits.max:
            return op
        scales = np.array(op.attrs["scales"], np.float32)
        is_one = scales.size == 1 and scales[0] == 1
        operands = [(self._literal if is_one else self._data)(op, scales, DType.f32)]
        if zeros.any():
            is_usual = zeros[0] in (limits.min, 128) or codes.id in self._constants
            if is_usual and (zeros == zeros[0]).all():
                operands.append(self._literal(op, zeros[:1], codes.dtype))
            else:
                operands.append(self._data(op, zeros, codes.dtype))
        attrs = {name: op.attrs[name] for name in ("qtype", "axis")}
        attrs |= {"group_shape": ()} if op.kind == "Dequantize" else {}
        return replace(op, kind=f"Dynamic{op.kind}", inputs=(*op.inputs, *operands), attrs=attrs)

    def _with_divisor_as_data(self, op: Op) -> Op:
        """ONNX rounds before it adds a zero point, so there the scale has an op of its own."""
        graph, (x, divisor) = self._original, op.inputs
        source, readers = graph.producers.get(divisor.id), graph.consumers[op.outputs[0].id]
        is_number = source and source.kind == "Constant" and not divisor.rank
        if not (source and is_number and [reader.kind for reader in readers] == ["Round"]):
            return op
        number = np.full((1,) if x.rank else (), constant_value(source))
        return replace(op, inputs=(x, self._data(op, number, divisor.dtype)))

    def _data(self, op: Op, numbers: np.ndarray[Any, Any], dtype: DType) -> Tensor:
        """Equal numbers are one tensor. A kernel then sees a zero point cancel on both sides."""
        array = numbers.astype(dtype.numpy)
        if (key := _key(array)) not in self._made:
            self._made[key] = self._in_memory(op, array, dtype)
        return self._made[key]

    def _literal(self, op: Op, number: np.ndarray[Any, Any], dtype: DType) -> Tensor:
        """It has a step too, for a kernel that loads it after all."""
        array = number.astype(dtype.numpy)
        attrs = {"value": constant_text(array.reshape(())), "shape": array.shape}
        tensor = self._in_memory(op, array, dtype)
        self.literals.append(Op(next(self._op_ids), "Constant", (), (tensor,), attrs))
        self._ops.append(self.literals[-1])
        return tensor

    def _in_memory(self, op: Op, array: np.ndarray[Any, Any], dtype: DType) -> Tensor:
        tensor = Tensor(next(self._tensor_ids), dtype, array.shape, dense_strides(array.shape, ()))
        self.steps.append(Step((op,), (), (tensor,), _Numbers(array), _key(array), "numbers"))
        return tensor


def _key(array: np.ndarray[Any, Any]) -> str:
    return f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
