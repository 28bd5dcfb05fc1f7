"""Whatever is wrong with a file, the user gets one `GraphError` that says what."""

import copy
import json
import random
import re

import pytest
from documents import document, node, single, tensor
from op_table import CASES

from jaxgraph.frontend import infer, load
from jaxgraph.graph import GraphError, deserialize, limits, serialize

WINDOW = {"strides": [1], "dilations": [1], "pads_begin": [0], "pads_end": [0]}
X, Y, Z = tensor(0, [4]), tensor(1, [4]), tensor(2, [4])


def relu(source, result, id=0):
    return node(id, "ReLU", [source], [result])


BAD_DOCUMENTS = {
    'expected an object with a "graph" list': {"nodes": []},
    "no ops to compute": document(node(0, "Wildcard", [], [X])),
    'graph[1]: "kind" is missing': document(relu(X, Y), {}),
    '"fpmath_mode" cannot be': document(relu(X, Y), fpmath_mode="fast"),
    "op 0 (ReLU): tensor 0: \"dtype\" cannot be 'f64'": document(relu(tensor(0, [4], "f64"), Y)),
    "negative dimension": single("ReLU", [4, -3]),
    "2 strides for a shape of rank 1": document(relu(X | {"stride": [4, 1]}, Y)),
    "rank 13; the limit is 12": single("ReLU", [1] * 13),
    "tensor 2, f32[1048576, 1048576], is over the limit": single("Add", [2**20, 1], [2**20]),
    "op 2 (ReLU): the graph has a cycle": document(relu(X, Z, 1), relu(Y, X, 2), relu(X, Y, 3)),
    "another op has the same id": document(relu(X, Y), relu(Y, Z)),
    "tensor 1 is also produced by op 0": document(relu(X, Y), relu(X, Y, 1)),
    "is f32[5] here but f32[4] elsewhere": document(relu(X, Y), relu(tensor(0, [5]), Z, 1)),
    "did you mean SoftMax?": single("Softmax", [2, 2]),
    "has no successor": single("Rsqrt", [4]),
    "did you mean transpose_b?": single("MatMul", [4], [4], transposeb=1),
    "the required attribute alpha is missing": single("Elu", [4]),
    "mode must be gelu_erf or gelu_tanh, not 'erf'": single("GELU", [4], mode="erf"),
    "axis must be a 64-bit integer": single("SoftMax", [4], axis=0.5),
    "got 1 inputs, but takes (a, b, bias?)": single("MatMul", [4]),
    "2 outputs are declared": document(node(0, "ReLU", [X], [Y, Z])),
    "Dequantize and Quantize": document(node(0, "MatMul", [tensor(0, [4], "s8"), Y], [Z])),
    "set transpose_b to 1": single("MatMul", [8, 64], [128, 64]),
    "shapes [3] and [4] do not broadcast": single("Add", [3], [4]),
    "auto_broadcast is none": single("Add", [1], [4], auto_broadcast="none"),
    "axis 1 is out of range for rank 1": single("SoftMax", [4]),
    "has 8 channels, but the weights expect 3": single(
        "Convolution", [1, 3, 8], [1, 3, 4], **WINDOW
    ),
    "strides has 1 entries, expected 2": single("Convolution", [1] * 4, [1] * 4, **WINDOW),
    "the window spans [5]": single("MaxPool", [1, 4, 1], kernel=[5], **WINDOW),
    "set dst_shape": single(
        "ConvolutionBackwardData", [1] * 3, [1] * 3, dst_shape=[0] * 12, **WINDOW
    ),
    "set use_affine to 0": single("LayerNorm", [2, 4]),
    "cannot reshape [6] to [4, -1]": single("StaticReshape", [6], shape=[4, -1], special_zero=0),
    "name an axis twice": single("ReduceSum", [2, 2], axes=[1, -1]),
    "exactly one of sizes and scales": single("Interpolate", [1, 2, 1], mode="nearest"),
}


@pytest.mark.parametrize("message", BAD_DOCUMENTS)
def test_bad_document(message):
    with pytest.raises(GraphError, match=re.escape(message)):
        load(BAD_DOCUMENTS[message])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"graph": [\n{"id": 0,}]}', "line 2"),
        (b'{"name": "caf\xe9"}', "save it as UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b'"\\' * 100_000, "not valid JSON"),
        (b"9" * 10_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file(tmp_path, content, message):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    with pytest.raises(GraphError, match=f"bad.json: .*{message}|hint: {message}"):
        load(path)


def test_bad_source(tmp_path):
    for source in (tmp_path, tmp_path / "absent.json", "", "a\0b", "x" * 5000, None, [1]):
        with pytest.raises(GraphError):
            load(source)


def test_limits(monkeypatch):
    with pytest.raises(GraphError, match="the limit is 100,000"):
        load({"graph": [None] * (limits.MAX_OPS + 1)})
    with pytest.raises(GraphError, match="the limit is 100,000"):  # before it is parsed
        deserialize.decode(b'{"outputs": [' * (limits.MAX_OPS + 1))
    monkeypatch.setattr(deserialize, "MAX_FILE_BYTES", 100)
    with pytest.raises(GraphError, match="over the limit"):
        load("op/f32/add")


@pytest.mark.parametrize("shapes", [{9: [1]}, {0: [-2]}, {0: "ab"}, {0: [3]}], ids=str)
def test_bad_new_shapes(shapes):
    with pytest.raises(GraphError, match="op/f32/add: "):
        infer(load("op/f32/add"), shapes)


JUNK = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    2**31,
    2**63,
    -(2**63),
    10**400,
    0.5,
    float("nan"),
    float("inf"),
]
JUNK += [
    "",
    "s64",
    "u4",
    "boolean",
    "NCX",
    "OIX",
    "per_channel",
    "\ud800",
    [],
    [0],
    [1, 2],
    [[]],
    {},
]


def mutate(value, rng):
    """Replace, drop or repeat one part of a document, mostly a leaf."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.9:
        mutate(value[key], rng)
    elif rng.random() < 0.15:
        del value[key]
    elif isinstance(value, list) and rng.random() < 0.15:
        value.append(copy.deepcopy(value[key]))
    else:
        value[key] = copy.deepcopy(rng.choice(JUNK))


def mutants(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        source = serialize.to_dict(rng.choice(CASES).build())
        entry = source["graph"][0]
        if rng.random() < 0.1:
            entry["kind"] = rng.choice(CASES).kind
        mutate(rng.choice([source, entry, entry["attrs"] or entry, entry["inputs"] or entry]), rng)
        yield source


def test_mutated_documents_load_or_are_refused():
    refused = 0
    for source in mutants(seed=0, count=1000):
        try:
            graph = load(source)
        except GraphError as error:
            assert str(error).encode()
            refused += 1
        else:
            assert load(json.loads(serialize.to_json(graph))).outputs == graph.outputs
    assert 300 < refused < 1000
