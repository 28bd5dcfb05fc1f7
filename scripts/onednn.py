"""Runs a graph on the real oneDNN library: the speed yardstick, and an outside oracle for values.

Set-up:  micromamba create -y -p PREFIX -c conda-forge 'onednn=3.13.4=omp*'
         export ONEDNN_PREFIX=PREFIX

Import this module before NumPy or JAX. Time oneDNN in a process of its own: OpenMP's workers spin
after each call and slow whatever runs next.
"""

from __future__ import annotations

import ctypes as C
import functools
import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

# Loaded before NumPy, which would otherwise pin the system's older C++ runtime.
PREFIX = Path(os.environ["ONEDNN_PREFIX"])
LIBRARY = C.CDLL(str(PREFIX / "lib/libdnnl.so"))
LIBRARY.dnnl_graph_set_constant_tensor_cache(1)  # constant weights are packed once

import ml_dtypes  # noqa: E402
import numpy as np  # noqa: E402

Doc = dict[str, Any]

DTYPES: dict[str, tuple[int, Any]] = {
    "f16": (1, np.float16), "bf16": (2, ml_dtypes.bfloat16), "f32": (3, np.float32),
    "s32": (4, np.int32), "s8": (5, np.int8), "u8": (6, np.uint8), "boolean": (8, np.bool_),
    "f8_e5m2": (9, ml_dtypes.float8_e5m2), "f8_e4m3": (10, ml_dtypes.float8_e4m3fn),
    "s4": (11, ml_dtypes.int4), "u4": (12, ml_dtypes.uint4), "s64": (16, np.int64),
}  # fmt: skip
PROPERTIES = {"undef": 0, "variable": 1, "constant": 2, "host_scalar": 0}  # all is host memory
FPMATH = ["strict", "bf16", "f16", "any", "tf32"]
KIND_ALIASES = {
    "BatchNormTrainingBackward": "BatchNormBackward",
    "BiasAddBackprop": "BiasAddBackward",
}
CPU, ANY, STRIDED, FUSION, ONE_OP_EACH = 1, 1, 2, 1, 2


class Unsupported(Exception):
    """oneDNN refuses the graph, or has no kernel for it on this processor."""


class LogicalTensor(C.Structure):
    _fields_ = [
        ("id", C.c_size_t), ("ndims", C.c_int), ("dims", C.c_int64 * 12), ("dtype", C.c_int),
        ("property", C.c_int), ("layout", C.c_int), ("strides", C.c_int64 * 12),
    ]  # fmt: skip


@functools.cache
def enum(name: str, prefix: str) -> dict[str, int]:
    """An enum of the installed header, keyed by lower-case name without underscores."""
    header = PREFIX / "include/oneapi/dnnl/dnnl_graph_types.h"
    text = re.sub(r"//.*", "", header.read_text())
    body = text[: text.index(f"}} {name};")].rsplit("{", 1)[1]
    values, value = {}, -1
    for member, given in re.findall(prefix + r"(\w+)(?: = (\w+))?", body):
        value = int(given, 0) if given else value + 1
        values[member.replace("_", "")] = value
    return values


def call(name: str, *args: Any) -> None:
    if status := getattr(LIBRARY, "dnnl_" + name)(*args):
        raise Unsupported(f"{name} returned status {status}")


def create(name: str, *args: Any) -> C.c_void_p:
    handle = C.c_void_p()
    call(name, C.byref(handle), *args)
    return handle


def strides_of(tensor: Doc) -> list[int]:
    shape, given = tensor["shape"], tensor.get("stride", [])
    known = len(given) == len(shape) and min(given, default=0) >= 0
    if tensor["layout_type"] == "strided" and known:
        return list(given)
    return [int(np.prod(shape[i + 1 :])) for i in range(len(shape))]


def logical(tensor: Doc, layout: int = STRIDED) -> LogicalTensor:
    rank = len(tensor["shape"]) if min(tensor["shape"], default=0) >= 0 else -1
    return LogicalTensor(
        tensor["id"],
        rank,
        tuple(tensor["shape"]),
        DTYPES[tensor["dtype"]][0],
        PROPERTIES[tensor["property_type"]],
        layout if rank >= 0 else ANY,
        tuple(strides_of(tensor)),
    )


def read(path: str | Path) -> Doc:
    """A graph file without its Wildcard ops, whose results thereby become inputs."""
    doc: Doc = json.loads(Path(path).read_bytes())
    return doc | {"graph": [op for op in doc["graph"] if op["kind"] != "Wildcard"]}


def ports(doc: Doc) -> tuple[dict[int, Doc], dict[int, Doc]]:
    """The graph's inputs and outputs by tensor id. An End op keeps its operand as an output."""
    made = {t["id"]: t for op in doc["graph"] for t in op["outputs"]}
    used = {t["id"]: t for op in doc["graph"] if op["kind"] != "End" for t in op["inputs"]}
    kept = {t["id"] for op in doc["graph"] if op["kind"] == "End" for t in op["inputs"]}
    return (
        {i: t for i, t in used.items() if i not in made},
        {i: t for i, t in made.items() if i not in used or i in kept},
    )


def aligned(size: int) -> np.ndarray:
    raw = np.zeros(size + 4096, np.uint8)
    return raw[-raw.ctypes.data % 4096 :][:size]


def view(memory: np.ndarray, tensor: Doc) -> np.ndarray:
    dtype = np.dtype(DTYPES[tensor["dtype"]][1])
    steps = [s * dtype.itemsize for s in strides_of(tensor)]
    return np.ndarray(tensor["shape"], dtype, memory, 0, steps)


def lay_out(tensor: Doc, value: np.ndarray) -> np.ndarray:
    """The bytes of `value` at the tensor's strides. 4-bit types pack the low half first."""
    dims = zip(tensor["shape"], strides_of(tensor), strict=True)
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in dims)
    memory = aligned((span + span % 2) * np.dtype(DTYPES[tensor["dtype"]][1]).itemsize)
    view(memory, tensor)[...] = value
    if tensor["dtype"] in ("s4", "u4"):
        memory[: memory.size // 2] = memory[::2] & 15 | memory[1::2] << 4
    return memory


def make_op(op: Doc) -> C.c_void_p:
    kind = KIND_ALIASES.get(op["kind"], op["kind"]).lower()
    kinds = enum("dnnl_graph_op_kind_t", "dnnl_graph_op_")
    handle = create("graph_op_create", C.c_size_t(op["id"]), kinds[kind], op["kind"].encode())
    for name, attr in op.get("attrs", {}).items():
        key = enum("dnnl_graph_op_attr_t", "dnnl_graph_op_attr_").get(name.replace("_", ""))
        if key is None:
            continue
        base, value = attr["type"].removesuffix("[]"), attr["value"]
        if base == "string":
            call("graph_op_set_attr_str", handle, key, value.encode(), C.c_size_t(len(value)))
            continue
        items = value if isinstance(value, list) else [value]
        array = ({"f32": C.c_float, "s64": C.c_int64, "bool": C.c_uint8}[base] * len(items))(*items)
        length = len(items) if isinstance(value, list) or base == "bool" else 0  # 0: a scalar
        call(f"graph_op_set_attr_{base}", handle, key, array, C.c_size_t(length))
    for side in ("input", "output"):
        for tensor in op[side + "s"]:
            call(f"graph_op_add_{side}", handle, C.byref(logical(tensor)))
    return handle


def partitions(doc: Doc, policy: int) -> list[C.c_void_p]:
    graph = create("graph_graph_create", CPU)
    to_int = doc.get("fpmath_mode_apply_to_int") == "true"
    call("graph_graph_set_fpmath_mode", graph, FPMATH.index(doc["fpmath_mode"]), int(to_int))
    for op in doc["graph"]:
        call("graph_add_op", graph, make_op(op))
    call("graph_graph_finalize", graph)
    call("graph_graph_filter", graph, policy)
    count = C.c_size_t()
    call("graph_graph_get_partition_num", graph, C.byref(count))
    found = (C.c_void_p * count.value)()
    call("graph_graph_get_partitions", graph, count, found)
    return [C.c_void_p(p) for p in found]


def port_ids(partition: C.c_void_p, side: str) -> list[int]:
    count = C.c_size_t()
    call(f"graph_partition_get_{side}_ports_num", partition, C.byref(count))
    found = (LogicalTensor * count.value)()
    call(f"graph_partition_get_{side}_ports", partition, count, found)
    return [t.id for t in found]


def counted(kind: Any, items: list[Any]) -> tuple[C.c_size_t, Any]:
    return C.c_size_t(len(items)), (kind * len(items))(*items)


class Program:
    """A compiled graph bound to its inputs. Calling it runs every partition and waits."""

    def __init__(self, doc: Doc, inputs: dict[int, np.ndarray], fused: bool = True) -> None:
        self.engine = create("engine_create", CPU, C.c_size_t(0))
        self.stream = create("stream_create", self.engine, 1)
        self.declared = {t["id"]: t for op in doc["graph"] for t in op["outputs"]}
        sources, self.sinks = ports(doc)
        self.memory = {i: lay_out(t, inputs[i]) for i, t in sources.items()}
        self.layouts = {i: logical(t) for i, t in sources.items()}
        parts = partitions(doc, FUSION if fused else ONE_OP_EACH)
        self.steps = [self.compile(p) for p in parts if port_ids(p, "output")]

    def compile(self, partition: C.c_void_p) -> tuple[Any, ...]:
        supported = C.c_uint8()
        call("graph_partition_is_supported", partition, C.byref(supported))
        if not supported:
            raise Unsupported("a partition is unsupported")
        ins, outs = port_ids(partition, "input"), port_ids(partition, "output")
        for i in outs:  # oneDNN picks the layouts between its own partitions
            self.layouts[i] = logical(self.declared[i], STRIDED if i in self.sinks else ANY)
        compiled = create("graph_compiled_partition_create", partition)
        pointer = C.POINTER(LogicalTensor)
        sides = [counted(pointer, [C.pointer(self.layouts[i]) for i in ids]) for ids in (ins, outs)]
        call("graph_partition_compile", partition, compiled, *sides[0], *sides[1], self.engine)
        for i in outs:
            layout, size = C.byref(self.layouts[i]), C.c_size_t()
            call("graph_compiled_partition_query_logical_tensor", compiled, C.c_size_t(i), layout)
            call("graph_logical_tensor_get_mem_size", layout, C.byref(size))
            self.memory[i] = aligned(size.value)
        sides = [counted(C.c_void_p, [self.tensor(i) for i in ids]) for ids in (ins, outs)]
        return compiled, self.stream, *sides[0], *sides[1]

    def tensor(self, i: int) -> C.c_void_p:
        layout, data = C.byref(self.layouts[i]), C.c_void_p(self.memory[i].ctypes.data)
        return create("graph_tensor_create", layout, self.engine, data)

    def __call__(self) -> None:
        for step in self.steps:
            call("graph_compiled_partition_execute", *step)
        call("stream_wait", self.stream)

    def outputs(self) -> dict[int, np.ndarray]:
        return {i: view(self.memory[i], t).copy() for i, t in self.sinks.items()}


def outputs(doc: Doc, inputs: dict[int, np.ndarray], fused: bool = True) -> dict[int, np.ndarray]:
    program = Program(doc, inputs, fused)
    program()
    return program.outputs()


class Oracle:
    """Computes outputs in a child process, because oneDNN aborts on some legal graphs."""

    def __init__(self) -> None:
        self.pool: ProcessPoolExecutor | None = None

    def __call__(
        self, doc: Doc, inputs: dict[int, np.ndarray], fused: bool = True
    ) -> dict[int, np.ndarray]:
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(outputs, doc, inputs, fused).result()
        except BrokenProcessPool:
            self.pool = None
            raise Unsupported("oneDNN crashed") from None
