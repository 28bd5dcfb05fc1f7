"""The compiled steps of a graph with state. They hold none of it, so forks share them."""

import weakref
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxgraph.compiler.arguments import Arguments, by_id, listing
from jaxgraph.compiler.execution.executable import Executable
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.programs.findings import Findings
from jaxgraph.compiler.programs.program import Program
from jaxgraph.frontend.open_axes import dims_of, with_dims
from jaxgraph.graph import Graph, GraphError, Shape, Tensor
from jaxgraph.graph.errors import blame, suggest
from jaxgraph.graph.model import DecoderStep
from jaxgraph.graph.templates import require_declared


class _FixedCaches(Findings):
    """Sets the signatures of a decoder apart from those of the model as it is."""

    @property
    def key(self) -> Hashable:
        return "fixed caches"


_FIXED = _FixedCaches()


class Steps(Program):
    def __init__(
        self, graph: Graph, constants: Arguments, options: Options, state: Mapping[Any, Any]
    ) -> None:
        super().__init__(graph, constants, options)
        with blame(source=graph.source):
            if not isinstance(state, Mapping) or not state:
                hint = 'name each input with the output that replaces it: {"cache": "new_cache"}'
                raise GraphError("state must be a dict that is not empty", hint=hint)
            found = by_id(graph, state, self.inputs)
            pairs = [(graph.tensors[i], _output(graph, key)) for i, key in found.items()]
            self.held = tuple(old for old, _ in pairs)
            self.keys = [
                key if isinstance(key, str) else i for key, i in zip(state, found, strict=True)
            ]
            self.pairs = {new.id: old.id for old, new in pairs}
            if len(self.pairs) < len(pairs):
                raise GraphError("one output cannot replace two inputs")
            if not graph.template:
                self._require_successors(graph)
        self.variables = tuple(t for t in self.inputs if t not in self.held)
        self.decoder = graph.template.decoder(self.pairs) if graph.template else None
        self._decoder_steps = weakref.WeakKeyDictionary[Executable, DecoderStep]()
        self._has_one_token_step = False
        self.changes_shape = False  # whether any step so far has changed that of a state tensor

    def sources(self) -> tuple[Graph, dict[int, Any], bytes]:
        return self._sources()

    def accept(self, given: Arguments) -> tuple[dict[int, Any], dict[int, Shape]]:
        arrays, shapes = self._accept(self.variables, given)
        return {i: self._reachable(array) for i, array in arrays.items()}, shapes

    def successors(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """The next state, from the values of a run."""
        return {old: values[new] for new, old in self.pairs.items()}

    def require_fit(self, shapes: Mapping[int, Shape]) -> None:
        require_declared(self.graph, shapes)

    def state_shapes(self, shapes: Mapping[int, Shape]) -> dict[int, Shape]:
        """Before the first call. An open axis has its size among `shapes`, or else none."""
        graph = self.graph
        spanning = self.decoder.spanning if self.decoder else {}
        given = {i: shape for i, shape in shapes.items() if i not in spanning}
        sized = with_dims(graph, dims_of(graph, given)) if graph.axes else graph
        batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 0)
        tensors = (t for t in sized.inputs if t.id in self.pairs.values())
        return {
            t.id: tuple(size if size >= 0 else 0 if n else batch for n, size in enumerate(t.shape))
            for t in tensors
        }

    def without_past(self, shapes: Mapping[int, Shape], length: int) -> dict[int, Shape]:
        """As a decoder is traced: an input that spans all positions has only the new ones."""
        assert self.decoder
        cut = dict(shapes)
        for i, axis in self.decoder.spanning.items():
            shape = shapes[i]
            if len(shape) <= axis or shape[axis] <= length:
                raise GraphError(
                    f"input {self.graph.tensors[i].label} has shape {list(shape)}",
                    hint=f"its axis {axis} must span the {length} past positions and the new ones",
                    source=self.graph.source,
                )
            cut[i] = (*shape[:axis], shape[axis] - length, *shape[axis + 1 :])
        return cut

    def most_added(self, shapes: Mapping[int, Shape]) -> int:
        """A bound on the positions that a call adds, and on its batch."""
        return max((size for shape in shapes.values() for size in shape[:2]), default=1)

    def for_call(
        self, shapes: Mapping[int, Shape], values: dict[int, Any], fixed: bool
    ) -> tuple[Executable, DecoderStep | None]:
        """With `fixed`, the shapes are those that the decoder takes. Probes add to `values`."""
        if not fixed:
            executable, kept = self._for_inputs(shapes, values, bound=False)
            values |= kept
            return executable, None
        executable = self._executable(shapes, False, _FIXED)
        step = self._decoder_steps[executable]
        if not self._has_one_token_step:  # what follows a prompt should not wait for a compile
            self._has_one_token_step = True
            with suppress(GraphError):
                self._executable(self._for_one_token(shapes, step.added), False, _FIXED)
        return executable, step

    def _for_one_token(self, shapes: Mapping[int, Shape], added: int) -> dict[int, Shape]:
        changed = dict(shapes)
        for tensor in (t for t in self.variables if len(t.shape) > 1):
            sizes = zip(shapes[tensor.id][1:], tensor.shape[1:], strict=True)
            rest = (1 if size == added and declared < 0 else size for size, declared in sizes)
            changed[tensor.id] = (shapes[tensor.id][0], *rest)
        return changed

    def _compile(
        self, shapes: Mapping[int, Shape], findings: Findings, declared: bool
    ) -> Executable:
        if findings is not _FIXED:
            graph, constants = self._traced(shapes, findings)
            if graph.is_probe:
                return Executable(graph, constants, self.options, declared)
            self._require_successors(graph)
            shape = {t.id: t.shape for t in (*graph.inputs, *graph.outputs)}
            self.changes_shape |= any(shape[new] != shape[old] for new, old in self.pairs.items())
            return Executable(graph, constants, self.options, declared, self.pairs)
        assert self.decoder
        with blame(source=self.graph.source):
            require_declared(self.graph, shapes)
            step = self.decoder.trace(self._with_constants(shapes))
        graph = replace(step.graph, fpmath=self.graph.fpmath, source=self.graph.source)
        self._require_successors(graph)
        variables = [t.id for t in graph.inputs if t.role != "constant"]
        constants = self._constants.for_trace(graph, variables)
        executable = Executable(graph, constants, self.options, declared, self.pairs)
        self._decoder_steps[executable] = step
        return executable

    def _require_successors(self, graph: Graph) -> None:
        """Each output must be fit for the next call. A model's fixed axes rule out other shapes."""
        ports = {t.id: t for t in (*graph.inputs, *graph.outputs)}
        for new, old in ((ports[i], ports[j]) for i, j in self.pairs.items()):
            cause = (
                f"output {new.label} is {new.type}, so it cannot replace {old.label}, {old.type}"
            )
            if new.dtype != old.dtype:
                raise GraphError(cause, source=graph.source)
            try:
                require_declared(self.graph, {old.id: new.shape} if new.known else {})
            except GraphError as error:
                raise GraphError(cause, hint=error.hint, source=graph.source) from None


def _output(graph: Graph, key: Any) -> Tensor:
    """A model with open axes has no ops yet, so `find` does not know its outputs."""
    named = [t for t in graph.outputs if getattr(key, "id", key) in (t.name, t.id)]
    tensor = named[0] if len(named) == 1 else graph.find(key)
    if tensor is None or tensor.id not in {t.id for t in graph.outputs}:
        closest = suggest(str(key), (t.name for t in graph.outputs if t.name))
        hint = closest or f"the outputs are: {listing(graph.outputs)}"
        raise GraphError(f"{key!r} is not an output", hint=hint)
    return tensor
