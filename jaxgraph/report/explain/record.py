"""An explanation as JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from jaxgraph.driver.environment import environment
from jaxgraph.driver.explain.explanation import Explanation
from jaxgraph.driver.explain.fusion import KernelInfo
from jaxgraph.driver.explain.sources import locations
from jaxgraph.graph import Op
from jaxgraph.report.result_reader import SCHEMA


def to_record(explanation: Explanation) -> dict[str, Any]:
    fusion, profile, ablations = explanation.fusion, explanation.profile, explanation.ablations
    record: dict[str, Any] = {
        "schema": SCHEMA,
        "environment": environment(),
        "case": explanation.case,
        "notes": explanation.notes,
        "ops": [_with_origins(op) for op in fusion.graph.ops],
        "bodies": [
            {"op_id": i, "impl": each.impl, "ops": [_with_origins(op) for op in each.ops]}
            for i, kernels in fusion.bodies.items()
            for each in kernels
        ],
        "lines": [asdict(line) for line in fusion.lines],
        "rewritten": [
            {**_op(each.op), "passes": each.passes, "op_ids": each.op_ids}
            for each in fusion.rewritten
        ],
        "partitions": [asdict(part) for part in fusion.partitions],
        "kernels": [_kernel(explanation, kernel) for kernel in fusion.kernels],
        "buffers": [asdict(buffer) for buffer in fusion.buffers],
        "transfers": [
            {
                "tensor_id": move.tensor.id,
                "nbytes": move.tensor.nbytes,
                "source": move.source,
                "target": move.target,
                "partition": move.partition,
            }
            for move in fusion.transfers
        ],
        "removed": [{"op_id": i, "reason": why} for i, why in fusion.removed.items()],
        "recomputed": [{"op_id": i, "kernels": at} for i, at in fusion.recomputed.items()],
        "declined": [{"op_id": i, "reason": why} for i, why in fusion.declined.items()],
        "choices": [{"op_id": i, **asdict(choice)} for i, choice in fusion.choices.items()],
        "temp_bytes": fusion.temp_bytes,
        "handover_bytes": fusion.handover_bytes,
    }
    if profile:
        record["profile"] = {
            "whole_ms": profile.whole_ms,
            "total_ms": profile.total_ms,
            "launches": profile.launches,
            "runs": profile.runs,
            "rooflines": {device: asdict(each) for device, each in explanation.rooflines.items()},
        }
    if ablations is not None:
        record["ablations"] = [
            {
                "tensor_id": each.tensor.id,
                "fused_ms": each.fused_ms,
                "cut_ms": each.cut_ms,
                "kernels": each.kernels,
                "gain": each.gain.value,
                "interval": each.gain.interval,
                "within_noise": each.gain.within_noise,
            }
            for each in ablations
        ]
    if explanation.timings:
        record["timings"] = {name: asdict(each) for name, each in explanation.timings.items()}
    return record


def _op(op: Op) -> dict[str, Any]:
    return {
        "id": op.id,
        "kind": op.kind,
        "name": op.name,
        "location": next(iter(locations(op)), ""),
    }


def _with_origins(op: Op) -> dict[str, Any]:
    return {**_op(op), "origins": [asdict(origin) for origin in op.origins]}


def _kernel(explanation: Explanation, kernel: KernelInfo) -> dict[str, Any]:
    record = asdict(kernel)
    if profile := explanation.profile:
        standing = explanation.standing(kernel)
        record["ms"] = profile.kernels_ms[kernel.number]
        record["share"] = profile.share(kernel.number)
        record["roofline"] = asdict(standing) if standing else None
    return record
