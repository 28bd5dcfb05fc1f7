"""Run the GPU tests, then the speed suite on the GPU beside torch.compile.

    pip install -e '.[cuda,test]' torch
    python scripts/gpu_suite.py [options of compare_peers.py]

Without a GPU, `--compile-only` runs just the tests that compile for a described H100.
The exit code is 1 if a test fails or a case has no valid result.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import compare_peers

from jaxgraph.compiler.devices import find_device
from jaxgraph.driver.environment import own_process
from jaxgraph.graph import GraphError

ROOT = Path(__file__).parents[1]


def run_tests(*paths: str, **variables: str) -> int:
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", *paths]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--compile-only", action="store_true")
    args, for_comparison = parser.parse_known_args()
    own_process()
    if args.compile_only:
        return run_tests("tests/gpu/test_compiling.py", JAX_PLATFORMS="cpu")
    find_device("gpu")  # or the tests would skip, and seem to pass
    failed = run_tests("tests/gpu", "tests/test_traps.py")
    return int(bool(compare_peers.main(["--engine=gpu", *for_comparison]) or failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GraphError as error:
        sys.exit(f"error: {error}")
