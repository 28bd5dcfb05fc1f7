"""From a graph to executables. Emits events and prints nothing."""

from jaxgraph.compiler.buffers import aligned_empty
from jaxgraph.compiler.entry import compile
from jaxgraph.compiler.execution.bound import Bound
from jaxgraph.compiler.execution.executable import Executable
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.partitions.partition import Partition
from jaxgraph.compiler.programs.batched import BatchedProgram
from jaxgraph.compiler.programs.program import CacheInfo, Program
from jaxgraph.compiler.programs.stateful import StatefulProgram
from jaxgraph.compiler.pure import to_jax

__all__ = [
    "BatchedProgram",
    "Bound",
    "CacheInfo",
    "Executable",
    "Options",
    "Partition",
    "Program",
    "StatefulProgram",
    "aligned_empty",
    "compile",
    "to_jax",
]
