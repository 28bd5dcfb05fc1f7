"""What the front process and a worker say to each other.

A frame is two lengths, a pickled `Job` or `Reply`, and a payload. Only the server's own processes
write these pickles; what a client sent is the payload, and stays bytes.
"""

import os
import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Literal

LENGTHS = struct.Struct("<QQ")
_ONE_WRITE = 64 << 10

Action = Literal[
    "start", "load", "drop", "metadata", "cache", "infer", "explain", "profile", "bench"
]
BytesLike = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Files:
    """A model in the served folder. The stamp changes when one of its files does."""

    graph: Path
    constants: Path | None
    stamp: tuple[tuple[int, ...], ...]

    @property
    def suffix(self) -> str:
        """Of the constants' file."""
        return self.constants.suffix if self.constants else ""


@dataclass(frozen=True)
class Stored:
    """An upload in the store. The stamp changes when it is replaced."""

    path: Path
    size: int
    stamp: tuple[int, int]

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> "Stored":
        return cls(path, status.st_size, (status.st_ino, status.st_mtime_ns))


@dataclass(frozen=True)
class Body:
    """An HTTP body as it arrived."""

    data: BytesLike = b""
    encoding: str = ""  # Content-Encoding
    json_size: int | None = None  # Inference-Header-Content-Length

    @property
    def size(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class Job:
    action: Action
    key: int = 0  # one load of one model
    name: str = ""
    source: Files | Stored | None = None  # for a load whose body holds no upload
    encoding: str = ""
    json_size: int | None = None
    busy_workers: int = 1  # as it is sent, its own among them


@dataclass(frozen=True)
class Reply:
    refusal: tuple[HTTPStatus, str] | None = None
    json_size: int | None = None  # set when binary tensors follow the JSON
    outgrown: bool = False  # the worker asks to be replaced


def frame(message: Job | Reply, payload: Sequence[BytesLike]) -> list[BytesLike]:
    """The pieces to write: one if they are small, and otherwise without a copy."""
    pickled, size = pickle.dumps(message), sum(map(len, payload))
    pieces = [LENGTHS.pack(len(pickled), size) + pickled, *payload]
    return [b"".join(pieces)] if size < _ONE_WRITE else pieces
