"""`jaxgraph.explain`: an explanation that can show itself."""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from rich.console import RenderableType

from jaxgraph.compiler import Executable, Options
from jaxgraph.driver.bench.inquiry import Inquiry
from jaxgraph.driver.cases import Settings
from jaxgraph.driver.check.checker import with_inputs
from jaxgraph.driver.explain import listings
from jaxgraph.driver.explain.explanation import Explanation
from jaxgraph.driver.status import Verdict
from jaxgraph.graph import Graph, GraphError
from jaxgraph.report.explain import dot, page, record, tree
from jaxgraph.report.text import make_console


@dataclass(frozen=True, repr=False)
class Explained(Explanation):
    executable: Executable = field(kw_only=True, compare=False)

    def emit(self, stage: str) -> str:
        """The program as `jaxpr`, `stablehlo`, `hlo`, `llvm` or `asm`."""
        return listings.emit(self.executable, stage)

    def to_dict(self) -> dict[str, Any]:
        return record.to_record(self)

    def to_dot(self) -> str:
        return dot.to_dot(self)

    def to_html(self) -> str:
        return page.to_html(self)

    def __rich__(self) -> RenderableType:
        return tree.render(self)

    def __repr__(self) -> str:
        text = io.StringIO()
        tree.print_explanation(make_console(text), self)
        return text.getvalue().rstrip()


def explain(
    graph: Graph,
    *,
    profile: bool = False,
    ablate: bool | Collection[int] = False,
    baselines: bool = False,
    inputs: Mapping[Any, Any] | None = None,
    seed: int = 0,
    max_ms: float = 3000.0,
    **options: Any,
) -> Explained:
    """Compile `graph` and say which ops each kernel holds. Print the result to see the tree.

    `profile` times each kernel. `ablate` times a cut at every fused edge, or at the tensors named.
    `baselines` times the unfused and XLA-only programs. The other keywords are those of `bench`.
    """
    settings = Settings(options=Options(**options), baselines=baselines, seed=seed, max_ms=max_ms)
    graph, given = with_inputs(graph, inputs or {})
    try:
        inquiry = Inquiry(graph, settings, given)
    except Verdict as verdict:
        raise GraphError(verdict.message, source=graph.source) from None
    found = inquiry.explain(graph.source or "graph", profile, ablate)
    return Explained(**vars(found), executable=inquiry.executable)
