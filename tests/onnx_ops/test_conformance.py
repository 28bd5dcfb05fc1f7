"""A seeded part of the onnx package's own node tests, and the list of what is refused."""

import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import jaxgraph

onnx = pytest.importorskip("onnx")
from onnx.backend.test.loader import load_model_tests  # noqa: E402
from onnx_nodes import results  # noqa: E402

from jaxgraph.frontend.onnx_import.functions import function_schema  # noqa: E402
from jaxgraph.frontend.onnx_import.ops import OPS  # noqa: E402

PAGE = (Path(__file__).parents[2] / "docs/onnx-ops.md").read_text()
PARTS, CASES_IN_A_PART = 4, 20
DOCUMENTED = "are not supported|no graph takes|the type|training_mode|Bernoulli|opset|be cast"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    return random.Random(0).sample(found, PARTS * CASES_IN_A_PART)


def plain(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


@pytest.mark.parametrize("part", range(PARTS))
def test_a_case_passes_or_is_refused_for_a_documented_reason(cases, part):
    passed = 0
    for case in cases[part::PARTS]:
        inputs, wanted = (list(map(plain, values)) for values in case.data_sets[0])
        feed = dict(zip((x.name for x in case.model.graph.input), inputs, strict=False))
        try:
            got = results(case.model, feed)
        except jaxgraph.GraphError as error:
            assert re.search(DOCUMENTED, str(error)), case.name
            continue
        for x, y in zip(got, map(np.asarray, wanted), strict=True):
            assert (x.dtype, x.shape) == (y.dtype, y.shape), case.name
            if y.dtype.kind in "biu":
                np.testing.assert_array_equal(x, y, case.name)
            else:
                rtol = 2**-6 if y.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(
                    x.astype(float), y.astype(float), rtol, 1e-6, True, case.name
                )
        passed += 1
    assert passed > CASES_IN_A_PART // 2


def test_the_docs_name_each_op_that_is_refused_and_each_of_onnx_runtimes():
    newest = 29  # a later onnx may bring more
    names = {
        s.name
        for s in onnx.defs.get_all_schemas_with_history()
        if not s.domain and s.since_version <= newest
    }
    refused = {n for n in names if ("", n) not in OPS and not function_schema("", n, newest)}
    row = next(line for line in PAGE.splitlines() if line.startswith("| Ops of ONNX's own"))
    assert refused == set(re.findall(r"\w+", row.split("|")[2])) & names
    assert all(re.search(rf"\b{name}\b", PAGE) for domain, name in OPS if domain)
