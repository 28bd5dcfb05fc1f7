"""Arrays in `.npy`, `.npz` and `.safetensors` files. Nothing here ever unpickles."""

import io
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import ml_dtypes
import numpy as np

from jaxgraph.compiler.arguments import exactly_as
from jaxgraph.graph import DType, GraphError, Tensor
from jaxgraph.graph.errors import blame
from jaxgraph.graph.limits import MAX_ARRAY_BYTES
from jaxgraph.graph.value_files import decode_safetensors, encode_safetensors
from jaxgraph.reference import Array

ARCHIVES = (".npz", ".safetensors")
TEXTS = {".txt": " ", ".csv": ",", ".tsv": "\t"}  # with the separator that we write
SUFFIXES = (".npy", *ARCHIVES, *TEXTS)


def format_of(path: Path) -> str:
    """The suffix that the file's first bytes call for; `.txt` for any that is not binary."""
    with _reading(path), path.open("rb") as file:
        head = file.read(9)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return ".npy"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return ".npz"
    if head[4:] == b"\0\0\0\0{":
        return ".safetensors"
    if (suffix := path.suffix.lower()) in (".npy", *ARCHIVES):
        raise GraphError(f"its content is not that of a {suffix} file", source=str(path))
    return ".txt"


def read_array(path: Path, max_bytes: int = MAX_ARRAY_BYTES) -> Array:
    """The array of a `.npy` file."""
    with _reading(path), path.open("rb") as file:
        return _npy(file, path.stat().st_size, max_bytes)


def read_arrays(
    path: Path, max_bytes: int = MAX_ARRAY_BYTES, reserve: Callable[[int], None] = lambda size: None
) -> dict[str, Array]:
    """The arrays of a `.npz` or `.safetensors` file. `reserve` is told their size first."""
    kind = format_of(path)
    with _reading(path):
        if kind == ".safetensors":
            _require_at_most(size := path.stat().st_size, max_bytes)
            reserve(size)
            return decode_safetensors(path.read_bytes())
        if kind != ".npz":
            raise GraphError("it is neither a .npz nor a .safetensors file")
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            _require_at_most(size := sum(member.file_size for member in members), max_bytes)
            reserve(size)
            if any(member.filename.endswith(".pkl") for member in members):
                hint = "save the tensors with safetensors.torch.save_file"
                raise GraphError("it is a pickle, which could run any code", hint=hint)
            arrays = {}
            for member in members:
                with archive.open(member) as file:
                    key = member.filename.removesuffix(".npy")
                    arrays[key] = _npy(file, member.file_size, max_bytes)
            return arrays


def fit(array: Array, tensor: Tensor, rounding: bool = False) -> Array:
    """`array` in the tensor's type, if that changes no value or only `rounding` does."""
    wanted = tensor.dtype.numpy
    if array.dtype == np.dtype(f"V{wanted.itemsize}") and not _is_standard(wanted):
        return array.view(wanted)  # as NumPy saves the types that it does not know
    if (converted := exactly_as(array, wanted)).dtype == wanted:
        return np.asarray(converted)
    is_real = array.dtype.kind in "fiu" or array.dtype == DType.bf16.numpy
    if not (rounding and is_real and tensor.dtype.is_float):
        hint = "--convert rounds them" if tensor.dtype.is_float else "see --quantize-input"
        cause = (
            f"input {tensor.label} is {tensor.dtype}, which cannot hold these {array.dtype} values"
        )
        raise GraphError(cause, hint=hint if is_real else "")
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
    if np.any(np.isfinite(array) & ~np.isfinite(converted)):
        largest = float(ml_dtypes.finfo(wanted).max)
        raise GraphError(f"input {tensor.label} is {tensor.dtype}, and a value is past {largest:g}")
    return np.asarray(converted)


def encode(arrays: Mapping[str, Array], suffix: str) -> bytes:
    """The content of a file with this suffix. A type that it cannot hold is widened, exactly."""
    file = io.BytesIO()
    if suffix == ".safetensors":
        return encode_safetensors(arrays)
    if suffix == ".npz":  # `np.savez` would mistake some names for its own keywords
        with zipfile.ZipFile(file, "w") as archive:
            for key, array in arrays.items():
                archive.writestr(f"{key}.npy", encode({key: array}, ".npy"))
        return file.getvalue()
    (array,) = map(_standard, arrays.values())
    if suffix == ".npy":
        np.save(file, array, allow_pickle=False)
    else:
        rows = array.reshape(math.prod(array.shape[:-1]), math.prod(array.shape[-1:]))
        np.savetxt(file, rows, _text_format(array.dtype), TEXTS[suffix])
    return file.getvalue()


def _text_format(dtype: np.dtype) -> str:
    if dtype.kind not in "fc":
        return "%d"
    return "%.17g" if np.finfo(dtype).bits > 32 else "%.9g"


def _is_standard(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == np.__name__


def _standard(array: Array) -> Array:
    if _is_standard(array.dtype):
        return array
    return array.astype(np.int8 if "int4" in array.dtype.name else np.float32)


def _npy(file: IO[bytes], size: int, max_bytes: int) -> Array:
    """NumPy would allocate whatever the header asks for, so that is held to the file's size."""
    _require_at_most(size, max_bytes)
    formats = np.lib.format
    old = formats.read_magic(file) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise GraphError("it holds pickled objects, which could run any code", hint="save numbers")
    if not dtype.itemsize or math.prod(shape) * dtype.itemsize > size:
        raise GraphError(f"it is cut short: its header promises {dtype}{list(shape)}")
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)


def _require_at_most(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise GraphError(f"it holds {size:,} bytes, and the limit is {max_bytes:,}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with blame(source=str(path)):
        try:
            yield
        except OSError as error:
            raise GraphError(f"cannot read it: {error.strerror or error}") from None
        except GraphError:
            raise
        except Exception as error:  # zlib, zipfile, NumPy and safetensors each have several kinds
            raise GraphError(f"it is damaged: {error}") from None
