"""A case: one problem with its settings. It pickles, and needs no file wherever it runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from jaxgraph.compiler import Options
from jaxgraph.compiler.arguments import at_shapes
from jaxgraph.driver.results import CaseResult
from jaxgraph.driver.status import Verdict
from jaxgraph.driver.timing import Budget
from jaxgraph.driver.timing.cold import ColdCache
from jaxgraph.frontend import infer, load, parse
from jaxgraph.frontend.loading import load_onnx
from jaxgraph.frontend.open_axes import with_dims
from jaxgraph.frontend.overrides import Overrides, apply
from jaxgraph.frontend.plugins import Plugin
from jaxgraph.frontend.python_cases import named_graph
from jaxgraph.graph import Graph, GraphError, Shape, deserialize, value_files
from jaxgraph.graph.errors import blame

MODES = ("C", "P", "CP", "L", "I", "R", "F", "S", "B")
_FAST_BUDGET_MS = 10.0


@dataclass(frozen=True)
class Settings:
    """What to do with a graph."""

    mode: str = "C"
    options: Options = field(default_factory=Options)
    baselines: bool = False  # also time the unfused and the XLA-only programs
    explained: bool = False  # keep an explanation in the result, with a profile if it is timed
    seed: int = 0
    input_files: tuple[str, ...] = ()  # each FILE or KEY=FILE; they take the place of the fill
    verbose: int = 0
    max_ms: float = 3000.0
    runs: int = 0
    cold_cache: ColdCache | None = None
    skip_impl: tuple[str, ...] = ()
    only_impl: tuple[str, ...] = ()
    allow_unimpl: bool = False
    expected_partitions: int = 0
    expected_kernels: int = 0
    check_memory: bool = True
    max_memory: int = 0  # bytes; 0 is what the machine has free
    perf_template: str = "def"

    @property
    def checked(self) -> bool:
        return "C" in self.mode

    @property
    def timed(self) -> bool:
        return self.mode in ("P", "CP", "F", "S")

    def without_disk_cache(self) -> Settings:
        """For whoever reports a compile time."""
        return replace(self, options=replace(self.options, disk_cache=False))

    @property
    def budget(self) -> Budget:
        if self.mode == "S":
            return Budget(runs=1, warm_up=False)
        return Budget(_FAST_BUDGET_MS if self.mode == "F" else self.max_ms, self.runs)


class GraphRecipe(Protocol):
    def graph(self, notes: list[str]) -> Graph:
        """Build the graph. What the user should know about it goes into `notes`."""


@dataclass(frozen=True)
class GraphFile:
    name: str
    content: bytes = field(repr=False)
    overrides: Overrides = field(default_factory=Overrides)
    values: bytes = field(default=b"", repr=False)  # the file that it was saved with, if any

    def graph(self, notes: list[str]) -> Graph:
        with blame(source=self.name):
            document = deserialize.decode(self.content)
            if not isinstance(document, dict):
                raise GraphError("not a oneDNN graph: expected a JSON object")
            is_plain = self.overrides == Overrides()
            graph = replace((load if is_plain else parse)(document), source=self.name)
            if graph.values_digest:
                graph = value_files.with_values(graph, self.values)
            return infer(graph) if is_plain else apply(graph, self.overrides, notes)


@dataclass(frozen=True)
class GraphInPython:
    """`FILE.py:NAME`. The file runs wherever the case does."""

    name: str
    content: bytes = field(repr=False)
    overrides: Overrides = field(default_factory=Overrides)

    def graph(self, notes: list[str]) -> Graph:
        path, _, name = self.name.rpartition(":")
        graph = replace(named_graph(Plugin(path, self.content), name), source=self.name)
        if replace(self.overrides, fit_scales=False) == Overrides():
            with blame(source=self.name):
                return infer(graph)
        return apply(graph, self.overrides, notes)


@dataclass(frozen=True)
class OnnxFile:
    """Too large to travel with its case, it is read from its path wherever the case runs."""

    name: str
    path: Path
    overrides: Overrides = field(default_factory=Overrides)
    dims: Mapping[str, int] = field(default_factory=dict)

    def graph(self, notes: list[str]) -> Graph:
        return self.traced(self.model(), {}, {}, notes)

    def model(self) -> Graph:
        """With the axes open that `--dim` gives no size."""
        return load_onnx(self.path, self.dims, self.name)

    def traced(
        self, model: Graph, shapes: Mapping[int, Shape], values: Mapping[int, Any], notes: list[str]
    ) -> Graph:
        """`model` for inputs of which some are given, and then changed as the knobs ask."""
        overrides, own = self.overrides, {t.id for t in model.inputs}
        specs = {i: spec for i, spec in overrides.shapes.items() if i in own}
        asked = {i: spec.shape for i, spec in specs.items() if spec.shape is not None}
        with blame(source=self.name):
            if overrides.mb:
                batches = [a[0] for a in model.axes.values() if a and isinstance(a[0], str)]
                if not batches:
                    hint = "export the model with a dynamic batch, and give that no other size"
                    raise GraphError("--mb: no input has an open first axis", hint=hint)
                model = with_dims(model, dict.fromkeys(batches, overrides.mb))
            shapes = {t.id: t.shape for t in model.inputs} | asked | dict(shapes)
            graph = at_shapes(model, shapes, values)
        others = replace(overrides, mb=0, fit_scales=False)
        return graph if others == Overrides() else apply(graph, others, notes)


@dataclass(frozen=True)
class Case:
    index: int
    driver: str  # graph, conv or deconv
    name: str  # the file or descriptor, after any knobs that change it
    repro: tuple[str, ...]
    settings: Settings = field(default_factory=Settings)
    problem: GraphRecipe | None = None
    verdict: Verdict | None = None  # for a case that is settled without running
    labels: Mapping[str, str] = field(default_factory=dict)  # for `--perf-template`

    def graph(self, notes: list[str]) -> Graph:
        if self.problem is None:
            raise GraphError(self.verdict.message if self.verdict else "the case has no graph")
        for extension in self.settings.options.extensions:
            if isinstance(extension, Plugin):
                extension.load()  # the graph may use its ops
        return self.problem.graph(notes)

    @property
    def has_overrides(self) -> bool:
        return isinstance(self.problem, GraphFile | GraphInPython) and (
            replace(self.problem.overrides, fit_scales=False) != Overrides()
        )

    def new_result(self) -> CaseResult:
        return CaseResult(self.name, self.index, self.repro)
