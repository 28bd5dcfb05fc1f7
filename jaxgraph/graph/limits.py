"""The largest input that we take. Each limit lies far beyond real use; see docs/limits.md."""

from jaxgraph.graph.errors import GraphError
from jaxgraph.graph.model import Tensor

MAX_FILE_BYTES = 256 << 20  # a graph or a result file
MAX_JSON_VALUES = 20_000_000  # a parsed value takes far more time and memory than its text
MAX_NON_FINITE = 1_000_000
MAX_OPS = 100_000
MAX_RANK = 12  # oneDNN's own
MAX_DIM = 2**31 - 1
MAX_TENSOR_BYTES = 1 << 40

MAX_ONNX_BYTES = 2**31 - 1  # Protocol Buffers' own; larger models keep external data
MAX_WEIGHT_BYTES = 1 << 40  # all of one model's
MAX_ONNX_NODES = 1_000_000

MAX_CASES = 1_000_000
MAX_BATCH_BYTES = 16 << 20  # a batch file or a table of runs
MAX_BATCH_WORDS = 1_000_000  # in all the batch files of one command
MAX_BATCH_READS = 10_000
MAX_BATCH_DEPTH = 64
MAX_TABLE_ROWS = 100_000

MAX_ARRAY_BYTES = 64 << 30  # for the arrays of one binary file
MAX_TEXT_BYTES = 256 << 20
MAX_TITLE_CHARACTERS = 1 << 20  # a text tensor may hold these, and so many for each element:
MAX_NUMBER_CHARACTERS = 200
MAX_PLUGIN_BYTES = 16 << 20


def check_size(tensor: Tensor) -> None:
    if tensor.rank > MAX_RANK:
        raise GraphError(f"tensor {tensor.id} has rank {tensor.rank}; the limit is {MAX_RANK}")
    if max(tensor.shape, default=0) > MAX_DIM:
        raise GraphError(
            f"tensor {tensor.id} has a dimension of {max(tensor.shape)}; the limit is {MAX_DIM}"
        )
    if tensor.known and tensor.nbytes > MAX_TENSOR_BYTES:
        raise GraphError(
            f"tensor {tensor.id}, {tensor.type}, is over the limit of {MAX_TENSOR_BYTES >> 40} TiB"
        )
