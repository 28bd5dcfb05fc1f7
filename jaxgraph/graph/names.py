"""Tensors' names in a format that has no key for them, and whose readers refuse unknown keys.

They follow the name of an op that touches them, as in `matmul_0@0=image@1=fc.weight`.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import quote, unquote

from jaxgraph.graph.model import Op, Tensor

_ENTRY = re.compile(r"@([0-9]{1,20})=([\w.~%/-]+)", re.ASCII)


def spell_names(op: Op) -> str:
    names = {t.id: t.name for t in (*op.inputs, *op.outputs) if t.name}
    return op.name + "".join(f"@{i}={quote(name)}" for i, name in names.items())


def read_names(op: Op) -> Op:
    names = {int(tensor_id): unquote(name) for tensor_id, name in _ENTRY.findall(op.name)}
    return replace(with_names(op, names), name=_ENTRY.sub("", op.name)) if names else op


def with_names(op: Op, names: Mapping[int, str]) -> Op:
    def named(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(replace(t, name=names[t.id]) if t.id in names else t for t in tensors)

    if not any(t.id in names for t in (*op.inputs, *op.outputs)):
        return op
    return replace(op, inputs=named(op.inputs), outputs=named(op.outputs))
