"""Record the code that is generated for described CPUs, and compare two records.

    python scripts/record_code.py before.json            # at one commit
    python scripts/record_code.py after.json before.json # at another

Nothing is run, so a change can be checked for a CPU that is not at hand. The second form lists each
case whose kernels, tasks or machine code differ, and its exit code is 1 if there is any.
"""

import argparse
import hashlib
import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import layers
import single_ops

from jaxgraph.compiler import Options
from jaxgraph.compiler.planning.plan import make_plan
from jaxgraph.graph import Graph
from jaxgraph.kernels.cpu import backend
from jaxgraph.kernels.cpu.target import x86

Record = dict[str, list[dict[str, Any]]]


def steps_of(graph: Graph, cpu: str, assemble: bool) -> list[dict[str, Any]]:
    constants = {t.id for t in graph.inputs if t.role == "constant"}
    with mock.patch.object(backend, "host", lambda: x86.described(cpu)):
        plan = make_plan(graph, constants, Options(), declared=True)
    steps = []
    for step in (*plan.folded, *plan.steps):
        facts: dict[str, Any] = {"kernel": step.impl, "ops": [op.id for op in step.ops]}
        if step.code:
            facts["tasks, scratch, threads"] = list(step.code.entry[:3])
        if step.code and assemble:
            text = step.code.assembly()
            facts["code"] = hashlib.sha256(text.encode()).hexdigest()[:16]
            facts["instructions"] = Counter(re.findall(r"^\t([a-z]\w*)", text, re.MULTILINE))
        steps.append(facts)
    return steps


def difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    for fact in ("kernel", "ops", "tasks, scratch, threads"):
        if old.get(fact) != new.get(fact):
            return f"{fact}: {old.get(fact)} -> {new.get(fact)}"
    before, after = Counter(old["instructions"]), Counter(new["instructions"])
    changes = [
        f"{after[x] - before[x]:+} {x}" for x in sorted(before | after) if before[x] != after[x]
    ]
    return ", ".join(changes) or "the same instructions, in other registers or another order"


def compare(old: Record, new: Record) -> int:
    """Prints the differences, and gives the number of cases with any."""
    changed = [name for name in new if old.get(name) != new[name]]
    for name in changed:
        before, after = old.get(name, []), new[name]
        if len(before) != len(after):
            print(f"{name}: {[x['kernel'] for x in before]} -> {[x['kernel'] for x in after]}")
            continue
        for was, now in zip(before, after, strict=True):
            if was != now:
                print(f"{name}: {now['kernel']}: {difference(was, now)}")
    print(f"{len(changed)} of {len(new)} cases differ")
    return len(changed)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("record", type=Path, help="the file to write")
    parser.add_argument("earlier", type=Path, nargs="?", help="a record to compare it with")
    parser.add_argument("--single-ops", action="store_true", help="their kernels and tasks too")
    args = parser.parse_args()
    record: Record = {}
    for cpu in ("zen5", "zen3"):
        for name, graph in (layers.suite() | layers.second_suite()).items():
            record[f"{cpu} {name}"] = steps_of(graph, cpu, assemble=True)
        for name, build in single_ops.recipes().items() if args.single_ops else ():
            record[f"{cpu} {name}"] = steps_of(build(), cpu, assemble=False)
    args.record.write_text(json.dumps(record))
    return int(bool(args.earlier and compare(json.loads(args.earlier.read_text()), record)))


if __name__ == "__main__":
    sys.exit(main())
