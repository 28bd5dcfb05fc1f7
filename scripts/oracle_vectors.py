"""Records what the real oneDNN computes on small random graphs of every op kind that it runs.

    ONEDNN_PREFIX=PREFIX python scripts/oracle_vectors.py

Writes tests/reference/onednn_vectors.jsonl.gz: a graph, its inputs and oneDNN's outputs on each
line. No result of ours decides what is kept.
"""

import onednn  # isort: skip  (it must load before NumPy)

import gzip
import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from jaxgraph.driver.fill import sample_inputs
from jaxgraph.frontend import Builder
from jaxgraph.graph import Graph, serialize

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from op_table import OUR_OWN_KINDS  # noqa: E402
from random_graphs import one_op  # noqa: E402
from random_ops import RECIPES  # noqa: E402

MANY_SETTINGS = ("Conv", "Pool", "Interpolate", "Norm", "uantize", "MatMul", "PReLU", "Dropout")
ALSO_IN_BF16 = ("Add", "Convolution", "GELU", "LayerNorm", "MatMul", "SoftMax", "TypeCast")
SEEDS_TRIED = 30


def is_misread(graph: Graph) -> bool:
    """oneDNN 3.13 does not pad the gradients of ConvTranspose as it pads ConvTranspose."""
    op = graph.ops[-1]
    return op.kind.startswith("ConvTransposeBackward") and op.attrs["auto_pad"] != "None"


def candidate(kind: str, seed: int, dtype: str) -> Graph:
    if kind != "Reciprocal":
        return one_op(kind, seed, dtype)
    b = Builder(dtype)  # oneDNN runs Reciprocal only as part of a division
    x, y = (b.input(name, [2, 3, 2 + seed]) for name in "xy")
    b.op("Multiply", y, b.op(kind, x))
    return b.build()


def listed(arrays: dict[int, np.ndarray]) -> dict[int, list[float]]:
    """Flat, in the fewest digits that give each value back."""
    return {
        tensor_id: array.ravel().tolist()
        if array.dtype.kind in "iub"
        else [float(str(value)) for value in array.astype(np.float32).ravel()]
        for tensor_id, array in arrays.items()
    }


def vectors(oracle: onednn.Oracle, kind: str, dtype: str) -> Iterator[dict[str, object]]:
    for seed in range(SEEDS_TRIED):
        graph = candidate(kind, seed, dtype)
        if is_misread(graph) or graph.inputs[0].size < 6:
            continue
        document, inputs = serialize.to_dict(graph), sample_inputs(graph, seed)
        if kind == "Dropout" and seed % 2:  # offset 0 draws from another stream
            inputs[graph.ops[-1].inputs[2].id] *= 0
        try:
            outputs = oracle(document, inputs)
        except onednn.Unsupported:
            continue
        name = f"{kind}-{dtype}-{seed}"
        yield {"name": name, "graph": document, "in": listed(inputs), "out": listed(outputs)}


def main() -> None:
    oracle, found = onednn.Oracle(), []
    for kind in sorted(RECIPES.keys() - OUR_OWN_KINDS):
        count = 5 if any(word in kind for word in MANY_SETTINGS) else 2
        own = list(islice(vectors(oracle, kind, "f32"), count))
        found += [*own, *islice(vectors(oracle, kind, "bf16"), int(kind in ALSO_IN_BF16))]
        if not own:
            print(f"oneDNN does not run {kind}")
    text = "".join(json.dumps(vector, separators=(",", ":")) + "\n" for vector in found)
    (TESTS / "reference/onednn_vectors.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    print(f"{len(found)} vectors")


if __name__ == "__main__":
    main()
