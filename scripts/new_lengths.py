"""Time the first call at each length of an ONNX model whose inputs are token ids and masks.

python scripts/new_lengths.py MODEL.onnx 128 100 77
"""

import argparse
import time
from pathlib import Path

import numpy as np

import jaxgraph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("lengths", nargs="+", type=int)
    args = parser.parse_args()
    program = jaxgraph.compile(jaxgraph.load(args.model))
    for length in args.lengths:
        feed = {t.name: np.ones((1, length), t.dtype.numpy) for t in program.inputs}
        start = time.perf_counter()
        program(feed)
        print(f"{length:6} {time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    main()
