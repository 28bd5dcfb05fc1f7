"""Refuse a command whose every file is unreadable, before two processes import JAX for it."""

import os
from collections.abc import Sequence

from jaxgraph.driver.benchdnn.batch import Lookup, python_file, read_words
from jaxgraph.driver.benchdnn.conv.descriptor import looks_like_descriptor
from jaxgraph.graph import GraphError, deserialize, onnx_files
from jaxgraph.graph.errors import blame
from jaxgraph.graph.files import read_bytes
from jaxgraph.graph.limits import MAX_PLUGIN_BYTES

# After these, bare words are not graphs, or there is something to write even if no case runs.
_LEFT_TO_THE_COMMAND = {"-h", "--help", "--conv", "--deconv", "--json", "--csv", "--html"}


def refusals(words: Sequence[str]) -> list[GraphError]:
    """Why each file cannot be read, or nothing if any of the words might name a good one."""
    if any(word.partition("=")[0] in _LEFT_TO_THE_COMMAND for word in words):
        return []
    lookup, errors = Lookup(), []
    for before, word in zip(["", *words], words, strict=False):
        option, name = "", word
        if word.startswith("-"):
            option, _, name = word.partition("=")
            if option not in ("--case", "--batch") or not name:
                continue
        elif before.startswith("-") and "=" not in before:
            option = before
        try:
            _read(lookup, name, is_batch=option == "--batch")
        except GraphError as error:
            if option in ("", "--case", "--batch"):  # or the word may be that option's value
                errors.append(error)
        else:
            return []
    return errors


def _read(lookup: Lookup, name: str, is_batch: bool) -> None:
    """A pipe can be read only once, so it counts as good."""
    if is_batch:
        if (path := lookup.find_batch(name)).is_file():
            read_words(path)
    elif file := python_file(name):
        if not os.path.exists(file) or file.is_file():  # noqa: PTH110
            read_bytes(file, MAX_PLUGIN_BYTES)
    elif onnx_files.is_model(name):
        if not name.startswith(onnx_files.HUB_PREFIX):
            lookup.find_model(name)
    elif not looks_like_descriptor(name):
        path, _ = lookup.find_case(name)
        if path.is_file():
            with blame(source=name):
                deserialize.from_dict(deserialize.read(path))
