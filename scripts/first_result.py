#!/usr/bin/env python3
"""Seconds to an ONNX model's first result, imports included, and the peak memory in MB.

Use:  python scripts/first_result.py MODEL.onnx ...     with each one's inputs in MODEL.npz
      python scripts/first_result.py MODEL.onnx --lengths 128 100 77     for open token ids
Each figure comes from a process of its own.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WAYS = ("onnxruntime", "no cache", "disk cache")


def first_result(way: str, path: Path) -> str:
    feed, start = dict(np.load(path.with_suffix(".npz"))), time.perf_counter()
    if way == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        onnxruntime.InferenceSession(path, options).run(None, feed)
    else:
        import jaxgraph

        jaxgraph.compile(jaxgraph.load(path), disk_cache=way == "disk cache")(feed)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return f"{time.perf_counter() - start:.2f} s, {peak} MB"


def in_own_process(way: str, path: Path, cache: str) -> str:
    words = [sys.executable, __file__, str(path), "--alone", way]
    environment = os.environ | {"JAXGRAPH_CACHE_DIR": cache}
    return subprocess.check_output(words, env=environment, text=True).strip()


def new_lengths(path: Path, lengths: list[int]) -> None:
    import jaxgraph

    program = jaxgraph.compile(jaxgraph.load(path))
    for length in lengths:
        feed = {t.name: np.ones((1, length), t.dtype.numpy) for t in program.inputs}
        start = time.perf_counter()
        program(feed)
        print(f"{length:6} {time.perf_counter() - start:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--lengths", nargs="+", type=int)
    parser.add_argument("--alone", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.alone:
        print(first_result(args.alone, args.models[0]))
    elif args.lengths:
        new_lengths(args.models[0], args.lengths)
    else:
        print(f"{'':18}", *(f"{way:>18}" for way in WAYS))
        for path in args.models:
            with tempfile.TemporaryDirectory() as cache:
                in_own_process("disk cache", path, cache)  # fills it
                figures = [in_own_process(way, path, cache) for way in WAYS]
            print(f"{path.stem:18}", *(f"{each:>18}" for each in figures), flush=True)


if __name__ == "__main__":
    main()
