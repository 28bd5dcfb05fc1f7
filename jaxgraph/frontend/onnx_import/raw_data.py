"""Take the large initializers' data out of a serialized model, since its parser would copy them."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxgraph.graph.mapped_files import release_pages

_VARINT, _BYTES, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}  # the wire types of Protocol Buffers
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # fields of a model, of a graph and of a tensor
_LEAST_BYTES = 16 << 10
_MOST_TENSOR_FIELDS = 100  # one that lists its numbers singly has far more


class _Field(NamedTuple):
    number: int  # 0 unless it holds bytes or a message
    whole: memoryview
    payload: memoryview


def split_raw_data(model: memoryview) -> tuple[bytes, dict[int, memoryview]]:
    """The model without those data, and views of them by their initializers' positions.

    A damaged model comes back whole, for the parser to refuse.
    """
    parts: list[bytes | memoryview] = []
    initializers: list[memoryview | None] = []
    try:
        for field in _fields(model):
            is_graph = field.number == _GRAPH
            parts.append(_graph(field.payload, initializers) if is_graph else field.whole)
    except (IndexError, KeyError):
        return bytes(model), {}
    return b"".join(parts), {n: data for n, data in enumerate(initializers) if data is not None}


def _graph(graph: memoryview, initializers: list[memoryview | None]) -> bytes:
    parts: list[bytes | memoryview] = []
    for field in _fields(graph):
        part: bytes | memoryview = field.whole
        if field.number == _INITIALIZER:
            initializers.append(None)
            if len(field.payload) >= _LEAST_BYTES and (split := _tensor(field.payload)):
                part, initializers[-1] = split
                release_pages(field.whole)
        parts.append(part)
    return _encoded(_GRAPH, b"".join(parts))


def _tensor(tensor: memoryview) -> tuple[bytes, memoryview] | None:
    others, data = [], None
    for count, field in enumerate(_fields(tensor)):
        if count > _MOST_TENSOR_FIELDS:
            return None
        if field.number == _RAW_DATA:
            data = field.payload
        else:
            others.append(field.whole)
    return None if data is None else (_encoded(_INITIALIZER, b"".join(others)), data)


def _fields(message: memoryview) -> Iterator[_Field]:
    start = 0
    while start < len(message):
        tag, body = _varint(message, start)
        number, wire_type = divmod(tag, 8)
        if wire_type == _BYTES:
            length, body = _varint(message, body)
            end = body + length
        elif wire_type == _VARINT:
            end = _varint(message, body)[1]
        else:
            end = body + _FIXED_WIDTHS[wire_type]
        if end > len(message) or not number:
            raise IndexError
        yield _Field(number if wire_type == _BYTES else 0, message[start:end], message[body:end])
        start = end


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for n in range(10):
        value |= (message[start + n] & 0x7F) << 7 * n
        if message[start + n] < 0x80:
            return value, start + n + 1
    raise IndexError


def _encoded(number: int, payload: bytes) -> bytes:
    head, length = bytearray([number * 8 + _BYTES]), len(payload)
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + payload
