"""Small ONNX models, each with its meaning in NumPy."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

_rng = np.random.default_rng(0)
TABLE, DENSE = _rng.normal(size=(50, 32)).astype("f4"), _rng.normal(size=(32, 64)).astype("f4")
KERNEL, BIAS = _rng.normal(size=(8, 3, 3, 3)).astype("f4"), _rng.normal(size=8).astype("f4")


def model(text, **weights):
    made = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    made.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    for n, node in enumerate(made.graph.node):
        node.name = f"/layer/{node.op_type}_{n}"
    return made


def encoder(batch="batch", length="length"):
    """Its mean divides by the length, which tracing folds into a number."""
    return model(
        f"""encoder (int64[{batch}, {length}] ids, int64[{batch}, {length}] attention_mask)
            => (float[{batch}, {length}, 64] states, int64[2] size, float[{batch}, 64] pooled) {{
            embedded = Gather(table, ids)
            projected = MatMul(embedded, dense)
            kept = Cast<to=1>(attention_mask)
            last = Constant<value_ints=[2]>()
            column = Unsqueeze(kept, last)
            states = Mul(projected, column)
            size = Shape(ids)
            one = Constant<value_ints=[1]>()
            total = ReduceSum<keepdims=0>(states, one)
            count = Gather(size, one)
            divisor = Cast<to=1>(count)
            pooled = Div(total, divisor)
        }}""",
        table=TABLE,
        dense=DENSE,
    )


def tokens(batch, length, seed=0):
    rng = np.random.default_rng(seed)
    shape = batch, length
    return {"ids": rng.integers(0, 50, shape), "attention_mask": rng.integers(0, 2, shape)}


def pooled(feed, dense=DENSE):
    return (TABLE[feed["ids"]].astype("f8") @ dense * feed["attention_mask"][..., None]).mean(1)


def reshaper():
    return model("g (float[n] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")


def convnet():
    return model(
        """convnet (float[batch, 3, 8, 8] image) => (float[batch, 8, 6, 6] features) {
            half = Constant<value_float=0.5>()
            bias = DequantizeLinear(codes, half)
            convolved = Conv(image, kernel, bias)
            positive = Relu(convolved)
            scaled = Mul(positive, half)
            features = Add(scaled, offset)
        }""",
        kernel=KERNEL,
        codes=np.arange(8, dtype="i4"),
        offset=BIAS.reshape(8, 1, 1),
    )


def saved(made, path, external=False):
    onnx.save(made, path, save_as_external_data=external, location="weights.data", size_threshold=0)
    return path
