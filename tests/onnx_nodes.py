"""ONNX models from a few nodes and their arrays. Import it after `importorskip("onnx")`."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

import jaxgraph


def model_of(text, feed, weights=None, outputs="y", opset=23, functions=""):
    """`text` is the graph's nodes. Its inputs take their types and shapes from `feed`."""
    imports = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    head = f"<ir_version: 10, opset_import: {imports}> test () => (float y)"
    model = parser.parse_model(f"{head} {{ {text} }} {functions}")
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    for name, x in feed.items():
        code = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, code, x.shape))
    for name, x in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
    return model


def results(model, feed):
    outputs = jaxgraph.compile(jaxgraph.load(model))(feed)
    return [np.asarray(outputs[x.name]) for x in model.graph.output]


def kinds(model):
    return {op.kind for op in jaxgraph.load(model).ops}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)
