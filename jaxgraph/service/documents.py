"""Read a request's JSON, within the memory budget, and pick typed fields out of it."""

import reprlib
import zlib
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

import orjson

from jaxgraph.graph import GraphError, deserialize
from jaxgraph.service.messages import BytesLike
from jaxgraph.service.refusal import Refusal, mebibytes

T = TypeVar("T")
JsonObject = dict[str, Any]
Reserve = Callable[[int, str], None]  # takes bytes from the budget until the request ends

_BYTES_PER_VALUE = 80  # a Python object, its place in a list, and the parser's node
_INFLATE_STEP = 4 << 20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_NOUNS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a boolean"}


def inflate(data: BytesLike, limit: int, reserve: Reserve) -> memoryview:
    stream, result = zlib.decompressobj(_GZIP_OR_ZLIB), bytearray()
    while not stream.eof:
        try:
            piece = stream.decompress(data, _INFLATE_STEP)
        except zlib.error as error:
            raise GraphError(f"cannot decompress the body: {error}") from None
        if not piece and not stream.eof:
            raise GraphError("the compressed body is cut short")
        reserve(len(piece), "the decompressed body")
        result += piece
        data = stream.unconsumed_tail
        if len(result) > limit:
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"decompressed, the body is over the limit of {mebibytes(limit)}",
                "the server's --max-body sets the limit",
            )
    if stream.unused_data:
        raise GraphError("more data follows the end of the compressed body")
    return memoryview(result)


def parsed_bytes(text: bytes) -> int:
    """An upper estimate of the memory that parsing takes."""
    return 3 * len(text) + _BYTES_PER_VALUE * sum(map(text.count, (b",", b"[", b"{")))


def parse(data: BytesLike, reserve: Reserve) -> JsonObject:
    """The object in a body. No body at all is an empty object."""
    text = bytes(data)
    reserve(parsed_bytes(text), "parsing the JSON")
    try:
        document = orjson.loads(text or b"{}")
    except orjson.JSONDecodeError:
        # Clients write NaN and Infinity, which the fast parser refuses.
        document = deserialize.decode(text)
    if not isinstance(document, dict):
        raise GraphError(f"the body must be a JSON object, not {reprlib.repr(document)}")
    return document


def field(entry: Any, key: str, kind: type[T], default: T | None = None) -> T:
    """As in the graph format, but that clients write null for a field that they leave out."""
    if not isinstance(entry, dict):
        raise GraphError(f'expected an object with "{key}", found {reprlib.repr(entry)}')
    value = default if entry.get(key) is None else entry[key]
    if value is None:
        raise GraphError(f'"{key}" is missing')
    if type(value) is not kind:
        raise GraphError(f'"{key}" must be {_NOUNS[kind]}, not {reprlib.repr(value)}')
    return value
