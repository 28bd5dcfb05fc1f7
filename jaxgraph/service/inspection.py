"""The explain, profile and bench endpoints, which work on a model at shapes that a client names."""

import reprlib

import numpy as np

from jaxgraph.driver.bench.runner import bench
from jaxgraph.driver.cases import Settings
from jaxgraph.driver.environment import environment
from jaxgraph.driver.memory import estimate_bytes
from jaxgraph.graph import Graph, GraphError
from jaxgraph.graph.errors import blame, suggest
from jaxgraph.report.explain.api import Explained, explain
from jaxgraph.report.result_file import case_record
from jaxgraph.report.result_reader import SCHEMA
from jaxgraph.service.documents import JsonObject, Reserve, field
from jaxgraph.service.footprint import estimated_bytes
from jaxgraph.service.hosted import Hosted, reshaped
from jaxgraph.service.inference import Response
from jaxgraph.service.tensors import read_shape

MAX_MS = 60_000
_DEFAULT_MS = 1000
_FIELDS = {
    "explain": ("inputs", "emit"),
    "profile": ("inputs", "emit", "max_ms", "ablate"),
    "bench": ("inputs", "max_ms"),
}
_VIEWS = {"tree": repr, "dot": Explained.to_dot}


def inspect(action: str, model: Hosted, request: JsonObject, reserve: Reserve) -> Response:
    if stray := next((key for key in request if key not in _FIELDS[action]), None):
        hint = suggest(stray, _FIELDS[action]) or f"its fields are: {', '.join(_FIELDS[action])}"
        raise GraphError(f"{action} has no field {reprlib.repr(stray)}", hint=hint)
    max_ms, emit = field(request, "max_ms", int, _DEFAULT_MS), field(request, "emit", str, "")
    if not 1 <= max_ms <= MAX_MS:
        raise GraphError(f'"max_ms" must be between 1 and {MAX_MS}')
    graph = _at_requested_shapes(model, request)
    settings = Settings("CP", baselines=True) if action == "bench" else Settings("I")
    needed = max(estimate_bytes(graph, settings), estimated_bytes(graph))
    reserve(needed, f"{action} at these shapes")

    options = vars(model.program.options) | {"disk_cache": False}  # compile times must be true
    own = model.graph.carried_constants
    constants = {i: np.asarray(x) for i, x in model.program.constants.items() if i not in own}
    if action == "bench":
        record = case_record(bench(graph, inputs=constants, max_ms=max_ms, **options))
        return Response.of({"schema": SCHEMA, "environment": environment(), "cases": [record]})
    found = explain(
        graph,
        profile=action == "profile",
        ablate=field(request, "ablate", bool, False),
        inputs=constants,
        max_ms=max_ms,
        **options,
    )
    record = found.to_dict()
    if emit:
        record["text"] = _VIEWS[emit](found) if emit in _VIEWS else found.emit(emit)
    return Response.of(record)


def _at_requested_shapes(model: Hosted, request: JsonObject) -> Graph:
    shapes = {}
    for entry in field(request, "inputs", list, []):
        name, tensor = model.inputs.find(entry)
        with blame(source=f"input {name}"):
            shapes[tensor.id] = read_shape(field(entry, "shape", list))
    for tensor in model.program.inputs:
        if not tensor.known and tensor.id not in shapes:
            raise GraphError(
                f"the graph leaves the shape of input {model.inputs.names[tensor.id]} open",
                hint='send {"inputs": [{"name": ..., "shape": [...]}]}',
            )
    return reshaped(model.graph, shapes)
