"""Compares a compiled graph with the NumPy reference."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from jaxgraph import compiler
from jaxgraph.compiler import forks
from jaxgraph.compiler.arguments import Arguments, as_array, at_shapes, by_id
from jaxgraph.driver.check.comparison import Comparison
from jaxgraph.driver.check.diagnosis import first_divergence
from jaxgraph.driver.check.expectation import Expectation
from jaxgraph.driver.check.stages import compare_stages
from jaxgraph.driver.check.tolerance import Winograd
from jaxgraph.graph import Graph, GraphError, Op
from jaxgraph.reference import Array, store

CheckStatus = Literal["PASSED", "FAILED", "MISTRUSTED"]
Outputs = Mapping[int, Any]
Runnable = compiler.Program | Callable[[Mapping[int, Array]], Outputs]

VARIANTS = {"unfused": {"policy": "debug"}, "xla": {"policy": "fusion", "kernels": "xla"}}
MANY_OUTPUTS, DOUBTFUL_SHARE = 8, 0.25


@dataclass(frozen=True, repr=False)
class CheckResult:
    status: CheckStatus
    message: str
    outputs: tuple[Comparison, ...] = ()
    seed: int = 0
    # The diagnosis of a failure:
    op: Op | None = None  # the first that diverges
    agrees: Mapping[str, bool] = field(default_factory=dict)  # for "unfused" and "xla"
    command: str = ""  # repeats it; empty if the command line cannot
    stages: tuple[Comparison, ...] = ()  # if the outputs alone proved too little

    def __repr__(self) -> str:
        return f"{self.status}: {self.message}"

    @property
    def passed(self) -> bool:
        """No element is wrong. That includes MISTRUSTED."""
        return self.status != "FAILED"

    @property
    def widened(self) -> bool:
        """Some output agrees only within a widened tolerance."""
        return any(c.widened for c in self.outputs)

    @property
    def errors(self) -> int:
        return sum(c.mismatches for c in self.stages or self.outputs)

    @property
    def total(self) -> int:
        return sum(c.tensor.size for c in self.stages or self.outputs)

    @property
    def relative_error(self) -> float:
        """The largest of an output. One that is all rounding counts only if no other does."""
        telling = [c for c in self.outputs if not (c.doubt and c.passed)] or self.outputs
        return max((c.relative_error for c in telling), default=0.0)


def check(
    graph: Graph,
    *,
    seed: int = 0,
    inputs: Arguments | None = None,
    program: Runnable | None = None,
    expected: Expectation | None = None,
    exact: bool = False,
    diagnose: bool = True,
    **options: Any,
) -> CheckResult:
    """Run `graph`, compiled with `options`, and compare its outputs with the reference.

    `inputs` replaces some or all of the seeded fill, and `exact` allows no error at all.
    `program` is judged instead of a fresh compile; any callable from inputs to outputs will do.
    To judge several against one reference run, pass each the same `expected`, from `expect`.
    """
    forks.refuse_if_forked()
    if isinstance(program, compiler.Program):
        _require_constants(program, expected.inputs if expected else by_id(graph, inputs or {}))
        options = keywords(program.options)
    expected = expected or expect(graph, seed=seed, inputs=inputs, exact=exact)
    runnable = program or _compiled(expected, options)
    outputs = _run(expected, runnable)
    comparisons = expected.compare(outputs, may_use_winograd(compiler.Options(**options)))
    result = _verdict(expected, comparisons, seed)
    if not isinstance(runnable, compiler.Program):
        return result
    result = by_stages(result, expected, runnable, outputs)
    wrong = [c for c in comparisons if not c.passed]
    if not diagnose or not wrong or result.stages:
        return result
    repeatable = graph.source and inputs is None and not (expected.exact or options.get("place"))
    repeatable = repeatable and not options.get("extensions")
    command = _command(graph.source, seed, compiler.Options(**options)) if repeatable else ""
    return _diagnosed(replace(result, command=command), wrong[0], expected, options)


def _verdict(expected: Expectation, comparisons: tuple[Comparison, ...], seed: int) -> CheckResult:
    if wrong := [c for c in comparisons if not c.passed]:
        return CheckResult("FAILED", "\n".join(map(str, wrong)), comparisons, seed)
    if differences := expected.against_function:
        lines = ["the JAX function gives other values than its graph", *map(str, differences)]
        return CheckResult("FAILED", "\n".join(lines), differences, seed)
    if doubt := _doubt(comparisons):
        return CheckResult("MISTRUSTED", f"the values agree, but {doubt}", comparisons, seed)
    return CheckResult("PASSED", "\n".join(map(str, comparisons)), comparisons, seed)


def by_stages(
    result: CheckResult, expected: Expectation, program: compiler.Program, outputs: Outputs
) -> CheckResult:
    """Settle a result that rests on `outputs` which are too sensitive to rounding to tell."""
    telling = [c for c in result.outputs if not c.is_sensitive]
    if result.status == "PASSED" or len(telling) == len(result.outputs):
        return result
    if _doubt(telling) or not all(c.passed for c in telling) or expected.against_function:
        return result
    stages = compare_stages(expected, program, outputs, may_use_winograd(program.options))
    if wrong := next((c for c in stages if not c.passed), None):
        op = expected.graph.producers[wrong.tensor.id]
        cause = f"the stage that ends in op {op.id} ({op.kind}) is wrong for the values that it got"
        return replace(result, status="FAILED", message=f"{wrong}\n{cause}", op=op, stages=stages)
    if not stages or any(c.is_sensitive for c in stages):
        return result
    message = (
        f"rounding spreads through this graph, so each of its {len(stages)} stages was checked "
        "from the values that the program gave it"
    )
    return replace(result, status="PASSED", message=message, stages=stages)


def _doubt(comparisons: Sequence[Comparison]) -> str:
    """A training step has some gradients that are zero or all rounding, and many that are not."""
    doubts = [f"tensor {c.tensor.id} {c.doubt}" for c in comparisons if c.doubt]
    are_few = len(comparisons) >= MANY_OUTPUTS and len(doubts) <= DOUBTFUL_SHARE * len(comparisons)
    return "" if are_few else "; ".join(doubts)


def expect(
    graph: Graph, *, seed: int = 0, inputs: Mapping[int, Any] | None = None, exact: bool = False
) -> Expectation:
    """Fill the inputs that are not given, and run the reference."""
    if inputs is None and not graph.template:
        return Expectation.sample(graph, seed, exact=exact)
    graph, given = with_inputs(graph, inputs or {})
    return Expectation.sample(graph, seed, given, exact=exact)


def with_inputs(graph: Graph, inputs: Arguments) -> tuple[Graph, dict[int, Array]]:
    """Some of the inputs by id, rounded to their declared types, and `graph` at their shapes."""
    forks.refuse_if_forked()
    given = {
        i: store(np.asarray(as_array(x, graph.tensors[i])), graph.tensors[i].dtype)
        for i, x in by_id(graph, inputs).items()
    }
    return at_shapes(graph, {t.id: given.get(t.id, t).shape for t in graph.inputs}, given), given


def keywords(options: compiler.Options) -> dict[str, Any]:
    return {f.name: getattr(options, f.name) for f in fields(options)}


def _require_constants(program: compiler.Program, inputs: Mapping[int, Any]) -> None:
    carried = program.graph.carried
    for tensor in program.graph.inputs:
        if tensor.id in inputs or tensor in program.inputs:
            continue
        own = np.asarray(program.constants[tensor.id])
        if tensor.id not in carried or carried[tensor.id].tobytes() != own.tobytes():
            raise GraphError(
                f"the program was compiled with constant {tensor.id}, which the reference needs",
                hint="pass the same constants as `inputs`",
                source=program.graph.source,
            )


def _compiled(expected: Expectation, options: Mapping[str, Any]) -> compiler.Program:
    graph = expected.graph
    return compiler.compile(graph, graph.constants_among(expected.inputs), state=None, **options)


def may_use_winograd(options: compiler.Options) -> Winograd:
    if any(engine.startswith("gpu") for engine in (options.engine, *options.place.values())):
        return True  # cuDNN chooses for itself
    return options.kernels != "xla" and options.winograd


def _run(expected: Expectation, program: Runnable) -> Outputs:
    """Run as `bench` does: constants given at compile time, the rest bound in declared order."""
    inputs = expected.inputs
    if not isinstance(program, compiler.Program):
        return program(inputs)
    bound = program.bind({t.id: inputs[t.id] for t in program.inputs})
    bound.poison()
    bound()
    return bound.outputs()


def _agrees(expected: Expectation, options: Mapping[str, Any]) -> bool:
    outputs = _run(expected, _compiled(expected, options))
    winograd = may_use_winograd(compiler.Options(**options))
    return all(c.passed for c in expected.compare(outputs, winograd))


def _diagnosed(
    result: CheckResult, wrong: Comparison, expected: Expectation, options: Mapping[str, Any]
) -> CheckResult:
    def fails(part: Graph) -> bool:
        op_ids = {op.id for op in part.ops}
        inner = {
            "cuts": [i for i in options.get("cuts", ()) if part.consumers.get(i)],
            "place": {i: engine for i, engine in options.get("place", {}).items() if i in op_ids},
        }
        partial = Expectation(part, expected.inputs, exact=expected.exact)
        return not _agrees(partial, {**options, **inner})

    op = first_divergence(expected.graph, wrong.tensor, fails)
    agrees = {name: _agrees(expected, {**options, **own}) for name, own in VARIANTS.items()}
    verdicts = {name: "agrees" if agreed else "fails too" for name, agreed in agrees.items()}
    lines = [
        result.message,
        f"first op to diverge: op {op.id} ({op.kind})" if op else "",
        f"the unfused program {verdicts['unfused']}; the XLA-only program {verdicts['xla']}",
        f"repeat with: {result.command}" if result.command else "",
    ]
    return replace(result, message="\n".join(filter(None, lines)), op=op, agrees=agrees)


def _command(source: str, seed: int, options: compiler.Options) -> str:
    command = "bench" if options.policy == "debug" else "check"  # bench checks the unfused program
    words = ["jaxgraph", command, f"--seed={seed}"]
    if options.engine != "cpu":
        words.append(f"--engine={options.engine}")
    if options.kernels == "xla":
        words.append("--kernels=xla")
    if options.winograd is not True:
        words.append("--alg=wino" if options.winograd else "--no-winograd")
    if options.cuts:
        words.append(f"--cut={'+'.join(map(str, options.cuts))}")
    return shlex.join([*words, source])
