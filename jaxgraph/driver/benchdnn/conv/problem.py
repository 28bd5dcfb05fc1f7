"""A convolution descriptor with its knobs, as a graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgraph.driver.benchdnn.conv import buffers
from jaxgraph.driver.benchdnn.conv.descriptor import Descriptor
from jaxgraph.driver.benchdnn.conv.epilogue import EpilogueBuilder
from jaxgraph.driver.benchdnn.conv.fill import sparse_integers
from jaxgraph.driver.benchdnn.conv.refusal import unimplemented
from jaxgraph.driver.benchdnn.conv.setup import ConvSetup
from jaxgraph.driver.benchdnn.conv.tags import (
    data_order,
    grouped_order,
    tag_of_strides,
    weights_order,
)
from jaxgraph.frontend import Builder, Value
from jaxgraph.frontend.overrides import with_tensors
from jaxgraph.graph import DType, Graph, GraphError, dense_strides
from jaxgraph.reference import Array

_ARGUMENTS = {"src": buffers.SRC, "wei": buffers.WEIGHTS, "dst": buffers.DIFF_DST}


@dataclass(frozen=True)
class ConvProblem:
    descriptor: Descriptor
    setup: ConvSetup

    def graph(self, notes: list[str]) -> Graph:
        return _Network(self.descriptor, self.setup, notes).graph

    def inputs(self, seed: int) -> tuple[dict[int, Array], bool]:
        """Sparse integers or the user's files, and whether a direct convolution must be exact."""
        network = _Network(self.descriptor, self.setup, [])
        tail, zero_point = network.tail, self.setup.zero_points.get("src")
        zero = zero_point.value if zero_point and not zero_point.varies else 0
        filled = sparse_integers(network.graph, seed, tail.fixed, tail.gain, zero)
        return filled | network.imported, tail.exact and not network.imported

    def labels(self) -> dict[str, str]:
        d, types = self.descriptor, self.setup.types
        sizes = [[getattr(axis, key) for axis in d.axes] for key in "iokspd"]
        neutral = (1, 1, 1, 1, 0, 0)
        i, o, k, s, p, dil = (([n] * 3 + row)[-3:] for n, row in zip(neutral, sizes, strict=True))
        return {
            "name": d.name,
            "mb": str(d.mb),
            "desc": d.text(),
            "DESC": ",".join(map(str, [d.groups, d.mb, d.ic, *i, d.oc, *o, *k, *s, *p, *dil])),
            "cfg": f"{types.src}{types.weights}{types.dst}",
            "sdt": f"{types.src}:{types.weights}:{types.dst}",
            "ddt": types.dst,
        }


class _Network:
    """Builds the graph. Tensors keep their forward names: `dst` is also the incoming gradient."""

    def __init__(self, descriptor: Descriptor, setup: ConvSetup, notes: list[str]) -> None:
        d, types, rank = descriptor, setup.types, 2 + len(descriptor.axes)
        self.descriptor, self.setup, self.builder = descriptor, setup, Builder()
        self.tail = EpilogueBuilder(self.builder, descriptor, setup)
        self.kind = "ConvTranspose" if d.deconv else "Convolution"
        channels = (d.ic, d.oc // d.groups) if d.deconv else (d.oc, d.ic // d.groups)
        self.shapes = {
            "src": (d.mb, d.ic, *(axis.i for axis in d.axes)),
            "wei": (*channels, *(axis.k for axis in d.axes)),
            "dst": (d.mb, d.oc, *(axis.o for axis in d.axes)),
        }
        self.types = {"src": types.src, "wei": types.weights, "dst": types.dst}
        self.grouped_shape = (d.groups, d.oc // d.groups, d.ic // d.groups, *self.shapes["wei"][2:])
        self.grouped_order = grouped_order(self._tag("wei", setup.weights_tag, notes), rank, notes)
        self.orders = {
            "src": data_order(self._tag("src", setup.src_tag, notes), rank, notes),
            "wei": self.grouped_order and weights_order(self.grouped_order, d.deconv),
            "dst": data_order(self._tag("dst", setup.dst_tag, notes), rank, notes),
        }
        self.arguments: dict[int, Value] = {}  # the inputs, by oneDNN's argument id
        if setup.bias_type and setup.direction.endswith("B"):
            notes.append(
                f"--dir={setup.direction} has an f32 bias: --bia-dt needs FWD_D, FWD_I or BWD_W"
            )
        if setup.is_forward:
            name, results = "dst", [self._forward()]
        elif setup.all_post_ops or setup.scales or setup.zero_points or setup.old.output_scale:
            raise unimplemented("a backward convolution with attributes")
        elif setup.direction == "BWD_D":
            name, results = "src", [self._backward_data()]
        else:
            name, results = "wei", self._backward_weights()
        graph, main = self.builder.build(*results), results[0].tensor
        laid_out = replace(main, strides=dense_strides(main.shape, self.orders[name]))
        self.graph = replace(with_tensors(graph, [laid_out]), fpmath=setup.fpmath or graph.fpmath)
        self.imported = self._import_buffers(notes)

    def _tag(self, name: str, tag: str, notes: list[str]) -> str:
        if name not in self.setup.strides:
            return tag
        if tag != "any":
            raise GraphError(f"{name} has both strides and the tag {tag}", hint="give one of them")
        shape = self.shapes[name]
        if name == "wei":
            shape = self.grouped_shape[0 if self.descriptor.g else 1 :]
        return tag_of_strides(self.setup.strides[name], shape, notes)

    def _import_buffers(self, notes: list[str]) -> dict[int, Array]:
        arguments, imported = self.arguments | self.tail.arguments, {}
        for argument, buffer in self.setup.buffers.items():
            if argument not in arguments:
                notes.append(f"{buffer.name} is not read: this case has no such input")
                continue
            tensor = arguments[argument].tensor
            if argument == buffers.WEIGHTS:
                order = self.grouped_order or tuple(range(len(self.grouped_shape)))
                grouped = buffer.array(tensor, self.grouped_shape, order)
                array = np.swapaxes(grouped, 1, 2) if self.descriptor.deconv else grouped
            else:
                array = buffer.array(tensor, tensor.shape, tensor.order)
            imported[tensor.id] = array.reshape(tensor.shape)
        return imported

    def _forward(self) -> Value:
        operands = [self._operand("src"), self._operand("wei", constant=True)]
        bias = None
        if self.setup.bias:
            bias = self.builder.constant("bias", [self.descriptor.oc], self.setup.bias)
            self.arguments[buffers.BIAS] = bias
            bias = bias if bias.dtype.is_float else bias.astype("f32")
        if bias is not None and not self.tail.late_scales:
            operands.append(bias)
        dtype = DType.f32 if self.tail.has_work else _computed_type(self.types["dst"])
        result = self.builder.op(self.kind, *operands, dtype=dtype, **self._window(forward=True))
        if self.tail.late_scales:
            result = self.tail.scale_sums(result, bias)
        return self.tail.finish(result, self.types["dst"], self.orders["dst"])

    def _backward_data(self) -> Value:
        operands = self._operand("dst"), self._operand("wei", constant=True)
        shape = {} if self.descriptor.deconv else {"dst_shape": self.shapes["src"]}
        return self._gradient(f"{self.kind}BackwardData", operands, "src", shape)

    def _backward_weights(self) -> list[Value]:
        src, dst = self._operand("src"), self._operand("dst")
        shape = {"weights_shape": self.shapes["wei"]}
        results = [self._gradient(f"{self.kind}BackwardWeights", (src, dst), "wei", shape)]
        if dtype := self.setup.bias:
            total = self.builder.op(
                "BiasAddBackward", dst, dtype=_computed_type(dtype), data_format="NCX"
            )
            results.append(self.tail.convert(total, dtype))
        return results

    def _gradient(
        self, kind: str, operands: tuple[Value, Value], name: str, attrs: dict[str, Any]
    ) -> Value:
        dtype, window = self.types[name], self._window(forward=False)
        result = self.builder.op(kind, *operands, dtype=_computed_type(dtype), **window, **attrs)
        return self.tail.convert(result, dtype)

    def _operand(self, name: str, constant: bool = False) -> Value:
        """Weights whose layout is left to us are constants, as they are packed ahead in oneDNN."""
        order, dtype = self.orders[name], self.types[name]
        declare = self.builder.constant if constant and order is None else self.builder.input
        value = declare(name, self.shapes[name], dtype, order=order)
        if dtype == DType.s32:
            raise unimplemented("convolution of s32 operands")
        self.arguments[_ARGUMENTS[name]] = value
        return self.tail.dequantize(value, name)

    def _window(self, forward: bool) -> dict[str, Any]:
        d = self.descriptor
        ends = [axis.trailing_pad(d.deconv) for axis in d.axes]
        # oneDNN takes no negative pad, so write none where something else says the same.
        spare = [-end if -axis.s < end < 0 else 0 for axis, end in zip(d.axes, ends, strict=True)]
        window = {
            "strides": [axis.s for axis in d.axes],
            "dilations": [axis.d + 1 for axis in d.axes],
            "pads_begin": [axis.p for axis in d.axes],
            "pads_end": [end + more for end, more in zip(ends, spare, strict=True)],
            "groups": d.groups,
            "data_format": "NCX",
            "weights_format": "IOX" if d.deconv else "OIX",
        }
        return window | ({"output_padding": spare} if d.deconv and forward else {})


def _computed_type(dtype: DType) -> DType:
    """The type in which an op leaves a result that is bound for `dtype`."""
    return dtype if dtype.is_float and dtype.bits > 8 else DType.f32
