"""Bodies, sound and broken, given straight to a worker's code."""

import copy
import gzip
import json
import random
from contextlib import suppress

import numpy as np
import orjson
import pytest
import safetensors.numpy
from documents import single
from serving import WEIGHTS, dense, dense_result, npz, request, upload, with_bytes_changed

from jaxgraph import Builder
from jaxgraph.compiler import Options
from jaxgraph.graph import DType, GraphError, Tensor
from jaxgraph.graph.dtypes import FILE_TYPES
from jaxgraph.graph.serialize import to_dict
from jaxgraph.service import tensors
from jaxgraph.service.documents import inflate, parse
from jaxgraph.service.hosted import Hosted
from jaxgraph.service.inference import Ports
from jaxgraph.service.ledger import Ledger
from jaxgraph.service.refusal import Refusal
from jaxgraph.service.uploads import read_upload

X = np.linspace(-1, 1, 32, dtype="f4").reshape(4, 8)
LEDGER = Ledger([0], 0, 64 << 20)
ODD_VALUES = [
    *(None, True, -1, 0, 3, 2**31, 2**64, 10**400, 1.5, float("nan"), 1e300),
    *("", "x", "0", "FP32", "\ud800", "\x00", [], [[]], [1, [2]], [2**40] * 3, [0, 2**62], {}),
    {"binary_data_size": 4},
]


def reserve(count, what):
    LEDGER.require(count, what)


def hosted(body, **options):
    source = read_upload(parse(body, reserve), reserve)
    return Hosted("m", source, Options(kernels="xla", **options), LEDGER, reserve)


@pytest.fixture(scope="module")
def model():
    return hosted(json.dumps(upload(dense(), npz(WEIGHTS))).encode())


def infer(model, document, binary=b""):
    text = json.dumps(document).encode()
    response = model.infer(memoryview(text + binary), len(text) if binary else None, reserve)
    return json.loads(response.parts[0])


def with_input(**fields):
    return {"inputs": [request(x=X)["inputs"][0] | fields]}


@pytest.mark.parametrize("dtype", FILE_TYPES)
def test_every_type_survives_both_forms(dtype):
    if dtype is DType.boolean:
        array = np.array([True, False])
    elif dtype.bits == 4:
        array = (np.arange(16) - (8 if dtype is DType.s4 else 0)).astype(dtype.numpy)
    else:  # any bits at all, NaN and the infinities among them
        array = np.frombuffer(random.Random(0).randbytes(4096), dtype.numpy)
    text = orjson.dumps(tensors.to_json(array, dtype))
    for back in (
        tensors.from_json(json.loads(text), dtype, array.shape),
        tensors.from_bytes(tensors.to_bytes(array, dtype), dtype, array.shape),
    ):
        assert back.dtype == dtype.numpy
        with np.errstate(invalid="ignore"):
            exact = "f8" if dtype.is_float else "i8"
            np.testing.assert_array_equal(back.astype(exact), array.astype(exact))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("f32", 1e39), ("f32", 10**400), ("f32", "1"), ("f32", None), ("f32", True)],
        *[("f16", 70_000), ("f8_e4m3", 500), ("f8_e4m3", float("inf")), ("boolean", 2)],
        *[("s8", 128), ("u8", -1), ("s4", 8), ("u4", 16), ("s32", 1.5), ("s64", 2**63)],
    ],
    ids=lambda value: str(value)[:10],
)
def test_no_value_wraps_or_overflows(dtype, value):
    with pytest.raises(GraphError, match=r"outside the range|is no"):
        tensors.from_json([0, value], DType(dtype), (2,))


def test_whole_numbers_may_have_a_point():
    assert tensors.from_json([2.0, 2**62 + 1], DType.s64, (2,)).tolist() == [2, 2**62 + 1]
    with pytest.raises(GraphError, match="is no INT64 value"):
        tensors.from_json([float(2**53)], DType.s64, (1,))


def test_any_true_byte_is_one():
    assert tensors.from_bytes(b"\0\2", DType.boolean, (2,)).tobytes() == b"\0\1"


def test_a_name_that_could_mean_another_port_gives_way_to_the_id():
    named = [(0, "x"), (1, "twin"), (2, "twin"), (3, "0"), (4, "")]
    ports = Ports.of("input", [Tensor(i, DType.f32, (1,), name=name) for i, name in named])
    assert list(ports.names.values()) == ["x", "1", "2", "3", "4"]
    assert ports.by_name["0"] is ports.by_name["x"]


def test_nested_data_ids_and_nulls(model):
    document = with_input(name="0", data=X.tolist(), parameters=None) | {
        "id": None,
        "outputs": None,
    }
    (output,) = infer(model, document)["outputs"]
    np.testing.assert_allclose(output["data"], dense_result(X).ravel(), atol=1e-5)


def test_a_body_of_bare_tensor_bytes(model):
    _, data = model.infer(memoryview(X[:3].tobytes()), 0, reserve).parts
    np.testing.assert_allclose(np.frombuffer(data, "f4"), dense_result(X[:3]).ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("document", "binary", "message"),
    [
        (with_input(data=X.T.tolist()), b"", "do not have the shape [4, 8]"),
        (with_input(data=[1.0]), b"", "takes 32 values, not 1"),
        (with_input(shape=[-1, 8]), b"", "integers of 0 or more"),
        (with_input(data=None, parameters={"binary_data_size": 128}), b"", "Inference-Header"),
        (with_input(data=None, parameters={"binary_data_size": 4}), bytes(4), "128 bytes, not 4"),
        (with_input(parameters={"binary_data_size": 128}), bytes(128), "both"),
        (with_input(parameters={"shared_memory_region": "r"}), b"", "not supported"),
        (with_input(), bytes(3), "3 bytes follow"),
        (with_input() | {"outputs": [{"name": "x"}]}, b"", "the outputs are: y"),
        (with_input() | {"outputs": [{"name": "y"}] * 2}, b"", "twice"),
        ({"inputs": with_input()["inputs"] * 2}, b"", "twice"),
    ],
    ids=range(11),
)
def test_refusals(model, document, binary, message):
    with pytest.raises(GraphError) as caught:
        infer(model, document, binary)
    assert message in str(caught.value)


def test_padding_counts_as_memory():
    window = {"kernel": [4000] * 2, "pads_begin": [3999] * 2, "pads_end": [3999] * 2}
    graph = single("AvgPool", [1, 2, 2, 1], strides=[4000] * 2, exclude_pad=0, **window)
    with pytest.raises(Refusal, match=r"the limit is 64\.0 MiB"):
        infer(hosted(json.dumps(graph).encode()), request(**{"0": np.ones((1, 2, 2, 1))}))


def test_a_run_reserves_its_intermediates():
    b, reserved = Builder(), []
    column, row = b.input("column", [1000, 2]), b.input("row", [2, 1000])
    b.op("SoftMax", column @ row, axis=-1) @ column
    body = json.dumps(request(column=np.ones((1000, 2)), row=np.ones((2, 1000)))).encode()
    model = hosted(json.dumps(to_dict(b.build())).encode(), policy="debug")
    model.infer(memoryview(body), None, lambda count, what: reserved.append(count))
    assert max(reserved) >= 4 * 1000 * 1000


def test_processes_share_one_budget():
    cells = [0, 0]
    mine, theirs = Ledger(cells, 0, 100), Ledger(cells, 1, 100)
    with theirs.holding(60, "theirs"):
        for count, status in ((41, 503), (101, 413)):
            with pytest.raises(Refusal) as caught:
                mine.take(count, "mine")
            assert caught.value.status == status
    mine.take(100, "mine")
    assert cells == [100, 0]


def with_one_value_changed(document, rng):
    document = copy.deepcopy(document)
    places, containers = [], [document]
    for container in containers:
        for key in list(container) if isinstance(container, dict) else range(len(container))[:3]:
            places.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    container, key = rng.choice(places)
    if rng.random() < 0.2:
        del container[key]
    else:
        container[key] = rng.choice(ODD_VALUES)
    return document


def outcomes(attempt, count):
    """How many attempts were accepted. Any error but our own fails the test."""
    rng, accepted = random.Random(0), 0
    for _ in range(count):
        with suppress(GraphError):
            attempt(rng)
            accepted += 1
    return accepted


@pytest.mark.parametrize("binary", [b"", X.tobytes()], ids=["json", "binary"])
def test_fuzzed_requests_raise_only_our_errors(model, binary):
    size = {"parameters": {"binary_data_size": len(binary)}, "data": None} if binary else {}
    document = json.loads(json.dumps(with_input(**size))) | {
        "id": "7",
        "parameters": {"binary_data_output": False},
        "outputs": [{"name": "y", "parameters": {"binary_data": True}}],
    }
    text = json.dumps(document).encode()

    def by_value(rng):
        infer(model, with_one_value_changed(document, rng), binary)

    def by_bytes(rng):
        json_size = rng.choice([len(text), len(text), None, 0, rng.randrange(2 * len(text))])
        model.infer(memoryview(with_bytes_changed(text + binary, rng)), json_size, reserve)

    assert 0 < outcomes(by_value, 1500) < 1500 and 0 < outcomes(by_bytes, 1500) < 1500


def test_fuzzed_uploads_raise_only_our_errors():
    graph = single("MatMul", [4, 8], [8, 16], transpose_a=0)
    weights = {"1": WEIGHTS["w"][:, :1].copy()}
    files = [
        (npz(weights), "npz"),
        (npz(weights, np.savez_compressed), "npz"),
        (safetensors.numpy.save(weights), "safetensors"),
    ]

    def attempt(rng):
        content, suffix = rng.choice(files)
        sound = upload(graph, content, suffix)
        body = rng.choice(
            [
                upload(graph, with_bytes_changed(content, rng), suffix),
                upload(with_one_value_changed(graph, rng), content, suffix),
                with_one_value_changed(sound, rng),
            ]
        )
        json.dumps(hosted(json.dumps(body).encode()).metadata())

    assert 0 < outcomes(attempt, 1200) < 1200


def test_fuzzed_compressed_bodies_raise_only_our_errors():
    body = gzip.compress(json.dumps(request(x=X)).encode(), mtime=0)

    def attempt(rng):
        assert inflate(with_bytes_changed(body, rng), 2**20, reserve) == gzip.decompress(body)

    assert 0 < outcomes(attempt, 500) < 500
