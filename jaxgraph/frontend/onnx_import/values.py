"""What flows along a model's edges while it is traced: numbers where they are known, or tracers."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from jax import Array, lax
from numpy.typing import NDArray

from jaxgraph.frontend.jax_import.graph_ops import named_constant
from jaxgraph.graph import DType, GraphError, Shape
from jaxgraph.graph.dtypes import BY_NUMPY

Known: TypeAlias = NDArray[Any]

MOST_FOLDED = 1 << 20  # elements of a result that NumPy computes while tracing
_MOST_FOLDED_POSITIONS, _MOST_FOLDED_WEIGHTS = 1 << 10, 16  # elements of an operand


class NeedsValue(GraphError):
    """A shape depends on numbers that only a call has."""

    def __init__(self, value: "Value") -> None:
        hint = "give the model real inputs"
        super().__init__(f"a shape depends on the value of {value.key!r}", hint=hint)
        self.value = value


@dataclass(eq=False)
class Value:
    """A tensor, or else a sequence. An optional that holds nothing is None instead."""

    numbers: Known | None = None
    tracer: Array | None = None
    items: "tuple[Value, ...] | None" = None
    key: str = ""  # under which its numbers are asked for
    is_named: bool = False  # whether it is a constant of the model, the same in every trace
    in_body: bool = False  # of a loop or branch that is decided at run time
    refold: "Callable[[], Value] | None" = None  # finds its numbers from those of its operands
    derived: MutableMapping[str, Any] = field(default_factory=dict)  # outlasts a trace

    @staticmethod
    def of(x: Any) -> "Value":
        if isinstance(x, Value):
            return x
        return Value(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else Value(tracer=x)

    @staticmethod
    def constant(name: str, array: Known, derived: MutableMapping[str, Any]) -> "Value":
        """It enters the trace now, so that no loop's body gets a copy of its own."""
        dtype_of(array)
        tracer = named_constant(name, array) if array.size > 1 else None
        return Value(array, tracer, key=name, is_named=True, derived=derived)

    @property
    def array(self) -> Any:
        """Its numbers, or else its tracer."""
        if self.items is not None:
            raise GraphError("it got a sequence in the place of a tensor")
        return self.tracer if self.numbers is None else self.numbers

    @property
    def traced(self) -> Array:
        return _entered(self._compact, self.shape) if self.tracer is None else self.tracer

    @cached_property
    def _compact(self) -> Known:
        """The importer knows an array by its identity, so all readers share one constant."""
        return _without_repeats(self.array)

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.array.dtype
        return dtype

    @property
    def is_small(self) -> bool:
        """Weights are left to graph ops, which keep their names and their narrow types."""
        is_weights = self.is_named and self.dtype not in (np.int64, np.int32, np.bool_)
        return bool(
            self.array.size <= (_MOST_FOLDED_WEIGHTS if is_weights else _MOST_FOLDED_POSITIONS)
        )

    @property
    def number(self) -> Any:
        """Its one element if that is known, or else None."""
        return self.numbers.item() if self.numbers is not None and self.numbers.size == 1 else None


def lifted(x: Any) -> Array:
    """NumPy's array or JAX's, in the trace."""
    return Value.of(x).traced


def _without_repeats(x: Known) -> Known:
    """The least array of which `x` is a broadcast, as far as that is quick to see."""
    once = np.asarray(x[tuple(slice(None) if stride else slice(1) for stride in x.strides)])
    if 1 < once.size <= MOST_FOLDED and once.tobytes() == once.flat[0].tobytes() * once.size:
        once = once[(slice(1),) * x.ndim]
    return np.asarray(once, order="C")


def _entered(x: Known, shape: Shape) -> Array:
    return lax.broadcast_in_dim(named_constant("", x), shape, range(x.ndim))


def dtype_of(x: Any) -> DType:
    if x.dtype not in BY_NUMPY:
        raise GraphError(f"the type {x.dtype} is not supported")
    return BY_NUMPY[x.dtype]


def numpy_type(code: int) -> np.dtype[Any]:
    """Of one of ONNX's element types."""
    try:
        return BY_NUMPY[np.dtype(ir.DataType(code).numpy())].numpy
    except (KeyError, TypeError, ValueError):
        name = ir.DataType(code).name if code in set(ir.DataType) else code
        raise GraphError(f"the type {name} is not supported") from None
