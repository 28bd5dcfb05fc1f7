"""Read users' files up to a limit, and write them so that a failure leaves the old content."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jaxgraph.graph.errors import GraphError


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise GraphError(f"cannot read it: {error.strerror}", source=str(path)) from None
    if len(content) > limit:
        raise GraphError(f"it is over the limit of {limit >> 20} MiB", source=str(path))
    return content


def read_text(path: Path, limit: int) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise GraphError("not UTF-8 text", hint="save it as UTF-8", source=str(path)) from None


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device, which cannot be replaced."""
    return path.is_fifo() or path.is_char_device()


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    try:
        if is_stream(path):
            path.write_bytes(data)
            return
        target = path.resolve()  # write through a symbolic link
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        with _replacing(target, draft):
            draft.write_bytes(data)
    except OSError as error:
        raise GraphError(f"cannot write it: {error.strerror}", source=str(path)) from None


@contextmanager
def replacing_privately(path: Path, draft_suffix: str) -> Iterator[BinaryIO]:
    """A new file that only its owner can read. It takes the place of `path` once it is whole."""
    handle, draft = tempfile.mkstemp(draft_suffix, dir=path.parent)
    with _replacing(path, Path(draft)), os.fdopen(handle, "wb") as file:
        yield file


@contextmanager
def _replacing(path: Path, draft: Path) -> Iterator[None]:
    """Rename `draft` to `path` if the block succeeds, and otherwise remove it."""
    try:
        yield
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
