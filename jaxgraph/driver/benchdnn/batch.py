"""Find the files that `--case` and `--batch` name, and split batch files into words."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jaxgraph.graph import GraphError, onnx_files
from jaxgraph.graph.errors import blame
from jaxgraph.graph.files import read_text
from jaxgraph.graph.limits import MAX_BATCH_BYTES, MAX_BATCH_WORDS
from jaxgraph.graph.shipped import cases_folder, find_case

_COMMENT = re.compile(r"(?<!\S)#.*")


def python_file(case: str) -> Path | None:
    """The file of a case of the form `FILE.py:NAME`. Unlike others, it is sought nowhere else."""
    if case.endswith((".py", ".py:")):
        example = f"{case.removesuffix(':')}:NAME"
        raise GraphError("no name follows the file", hint=f"write {example}", source=case)
    path = case.rpartition(":")[0]
    return Path(path) if path.endswith(".py") else None


class Lookup:
    """A name is tried as given, then beside each file found so far, then among the shipped ones."""

    def __init__(self) -> None:
        self._folders: dict[Path, None] = {}  # oldest first
        self._cases: dict[tuple[str, int], tuple[Path, str]] = {}

    def find_batch(self, name: str) -> Path:
        if (path := self._find(name)) is None:
            raise GraphError("no such batch file", source=name)
        return path

    def find_case(self, name: str) -> tuple[Path, str]:
        """The file, and a name that finds the same file without this lookup's memory."""
        key = name, len(self._folders)  # a new folder may change the answer
        if key not in self._cases:
            self._cases[key] = self._find_case(name)
        return self._cases[key]

    def find_model(self, name: str) -> tuple[Path, str]:
        """As `find_case`, for an ONNX file. This downloads one that is on the hub."""
        path = self._find(name) or onnx_files.locate(name)
        with blame(source=name):
            onnx_files.require_whole(path)
        return path.absolute(), name if name.startswith(onnx_files.HUB_PREFIX) else str(path)

    def _find_case(self, name: str) -> tuple[Path, str]:
        path = self._find(name)
        if path is None:
            with blame(source=name):
                if os.path.isdir(name):  # noqa: PTH112
                    raise GraphError("is a folder", hint="name the graph files in it")
                return find_case(name), name
        return path, name if _first(name, [Path(), cases_folder()]) == path else str(path)

    def _find(self, name: str) -> Path | None:
        path = _first(name, [Path(), *self._folders, cases_folder()])
        if path is not None and cases_folder() not in path.parents:
            self._folders[path.parent] = None
        return path


def _first(name: str, folders: list[Path]) -> Path | None:
    # Unlike Path's, these tests say no to a name that is too long. A pipe will do for a file.
    exists, is_folder = os.path.exists, os.path.isdir
    candidates = (folder / name for folder in folders)
    return next((path for path in candidates if exists(path) and not is_folder(path)), None)


def read_words(path: Path) -> list[str]:
    """One more than the limit at most."""
    words = split_words(read_text(path, MAX_BATCH_BYTES))
    if kept := list(itertools.islice(words, MAX_BATCH_WORDS + 1)):
        return kept
    raise GraphError("the batch file is empty", source=str(path))


def split_words(text: str) -> Iterator[str]:
    """`#` starts a comment. A backslash after a word, even apart, glues it to the next."""
    pieces: list[str] = []
    previous = ""
    for word in _COMMENT.sub("", text.replace("\r", "\n")).split():
        # Glued on, an option could only be a mistake: this is a break as a shell has them.
        shell_break = previous == "\\" and word.startswith("--")
        if shell_break or not (previous.endswith("\\") or word == "\\"):
            if any(pieces):
                yield "".join(pieces)
            pieces.clear()
        pieces.append(word.removesuffix("\\"))
        previous = word
    if any(pieces):
        yield "".join(pieces)
