"""The models in the served folder. The server only ever reads it."""

import reprlib
import stat
from http import HTTPStatus
from pathlib import Path

from jaxgraph.graph import GraphError, onnx_files
from jaxgraph.service.messages import Files
from jaxgraph.service.refusal import Refusal

GRAPH_SUFFIXES = (".json", onnx_files.SUFFIX)
CONSTANT_SUFFIXES = (".npz", ".safetensors")
_MAX_NAME_BYTES = 200


def is_name(name: str) -> bool:
    return (
        name.isprintable()
        and 0 < len(name.encode()) <= _MAX_NAME_BYTES
        and not name.startswith(".")
        and not {"/", "\\"} & set(name)
    )


def require_name(name: str) -> None:
    if not is_name(name):
        raise GraphError(
            f"{reprlib.repr(name)} cannot be the name of a model",
            hint=f"use up to {_MAX_NAME_BYTES} bytes of printable text, "
            "with no slash and no leading dot",
        )


class Folder:
    def __init__(self, path: Path | None) -> None:
        """`path` may also be one ONNX file, which is then the only model."""
        self._only = path if path and onnx_files.is_model(path) and not path.is_dir() else None
        try:
            self._path = path and (path.parent if self._only else path).resolve(strict=True)
            if self._only:
                self._only.stat()
            elif self._path:
                next(self._path.iterdir(), None)
        except OSError as error:
            raise GraphError(
                f"cannot serve it: {error.strerror}",
                hint="name an ONNX file, or a folder with NAME.json or NAME.onnx for each model",
                source=str(path),
            ) from None

    def names(self) -> list[str]:
        if self._only or not self._path:
            paths = [self._only] if self._only else []
        else:
            paths = [path for suffix in GRAPH_SUFFIXES for path in self._path.glob(f"*{suffix}")]
        return list({path.stem for path in paths if is_name(path.stem) and not path.is_dir()})

    def find(self, name: str) -> Files | None:
        """The model's files as they are now."""
        require_name(name)
        if self._only:
            graph = self._file(self._only.name) if name == self._only.stem else None
        else:  # `jaxgraph convert` may have left a graph file beside its model
            graph = next(filter(None, (self._file(name + each) for each in GRAPH_SUFFIXES)), None)
        if not graph:
            return None
        if onnx_files.is_model(graph[0]):
            return Files(graph[0], None, (graph[1],))
        constants = [file for suffix in CONSTANT_SUFFIXES if (file := self._file(name + suffix))]
        if len(constants) > 1:
            raise GraphError(
                f"both {' and '.join(path.name for path, _ in constants)} exist",
                hint="keep the constants in one of them",
            )
        stamp = tuple(stamp for _, stamp in (graph, *constants))
        return Files(graph[0], constants[0][0] if constants else None, stamp)

    def _file(self, name: str) -> tuple[Path, tuple[int, ...]] | None:
        if self._path is None:
            return None
        path = self._path / name
        try:
            status = path.lstat()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise GraphError(f"cannot read the file: {error.strerror}", source=name) from None
        if stat.S_ISLNK(status.st_mode):
            if not path.is_file():
                raise GraphError("this link leads to no file", source=name)
            if not self._only and not path.resolve().is_relative_to(self._path):
                raise Refusal(
                    HTTPStatus.FORBIDDEN,
                    f"{name}: this link leads out of the served folder",
                    "copy the file into the folder, or make a hard link",
                )
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise GraphError("not a regular file", source=name)
        return path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
