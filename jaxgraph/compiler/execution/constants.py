"""A program's constants, and what is computed from them once."""

import copy
import hashlib
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler.cache import artefacts
from jaxgraph.compiler.cache.disk import DiskCache
from jaxgraph.compiler.devices import Device, find_device
from jaxgraph.compiler.execution.host_folding import fold_on_host, host_steps
from jaxgraph.compiler.planning.plan import Plan
from jaxgraph.compiler.planning.tracing import needed, trace
from jaxgraph.compiler.xla import xla_options
from jaxgraph.graph import Graph, Order, Tensor
from jaxgraph.graph.mapped_files import release_pages, require_unchanged
from jaxgraph.kernels.orders import to_logical, to_physical
from jaxgraph.kernels.step import Step, generated_code
from jaxgraph.ops import storage

Folds = dict[tuple[int, ...], jax.stages.Compiled]  # of one plan, by the ids of what they compute


class Constants:
    """Folded and packed values are shared between signatures, and live while one uses them."""

    def __init__(self, given: Mapping[int, Any], device: Device) -> None:
        """A NumPy array among those `given` stays where it is, and only what plans read is kept."""
        self.given, self._device = given, device
        self._recipes = {i: str(i) for i in given}
        self._derived: weakref.WeakValueDictionary[Hashable, jax.Array]
        self._derived = weakref.WeakValueDictionary()

    def for_trace(self, graph: Graph, variables: Collection[int]) -> "Constants":
        """Those of one trace of a model: its weights, and the arrays that tracing has made."""
        own, given, recipes = copy.copy(self), {}, {}
        for t in graph.inputs:
            if t.id in self.given:
                given[t.id], recipes[t.id] = self.given[t.id], self._recipes[t.id]
            elif t.id not in variables:  # its id means something else in other traces
                given[t.id] = storage.to_storage(graph.values[t.id], t.dtype)
                recipes[t.id] = f"{t.type} {t.name or _digest(given[t.id])}"
        own.given, own._recipes = given, recipes
        return own

    def resolve(
        self, plan: Plan, disk: DiskCache, folds: Folds | None = None
    ) -> dict[int, jax.Array]:
        """Every constant that the plan's steps read, in memory order. `folds` keeps the code."""
        recipes = dict(self._recipes)
        for step in plan.folded:
            recipe = repr((step.key, [recipes[t.id] for t in step.inputs]))
            digest = hashlib.sha256(recipe.encode()).hexdigest()
            recipes |= {t.id: f"{digest}.{n}" for n, t in enumerate(step.outputs)}
        read = {t.id: t for step in plan.steps for t in step.inputs if t.id in recipes}
        keys = {i: (recipes[i], plan.orders[i]) for i in read}
        found = {
            i: self.given[i]
            if isinstance(self.given.get(i), jax.Array)
            and list(plan.orders[i]) == sorted(plan.orders[i])
            else self._derived.get(keys[i])
            for i in read
        }
        values = {i: array for i, array in found.items() if array is not None}
        if missing := [t for t in read.values() if t.id not in values]:
            arrays = self.fold(plan.folded, plan.orders, missing, disk, folds)
            for tensor, array in zip(missing, arrays, strict=True):
                values[tensor.id] = self._derived[keys[tensor.id]] = array
        return values

    def fold(
        self,
        folded_steps: Sequence[Step],
        orders: Mapping[int, Order],
        wanted: Sequence[Tensor],
        disk: DiskCache,
        folds: Folds | None = None,
    ) -> list[jax.Array]:
        """Compute the wanted results of these steps, in memory order."""
        steps = needed(folded_steps, (t.id for t in wanted))
        require_unchanged(self.given.values())
        if self._device.platform != "cpu":
            return self._fold_in_xla(steps, self.given, orders, wanted, disk, folds)
        early = host_steps(steps, self.given)
        made = {t.id for step in early for t in step.outputs}
        late = [step for step in steps if made.isdisjoint(t.id for t in step.outputs)]
        quick = {t.id: t for t in wanted if t.id in made or t.id in self.given}
        arrays = fold_on_host(early, self.given, list(quick.values()), orders)
        results = dict(zip(quick, jax.device_put(arrays, self._device), strict=True))
        if slow := [t for t in wanted if t.id not in quick]:
            # Apart from the others, whose block would keep them in memory.
            handed = {t.id: t for step in late for t in step.inputs if t.id in made}
            arrays = fold_on_host(early, self.given, list(handed.values()), orders)
            given = {i: to_logical(x, orders[i]) for i, x in zip(handed, arrays, strict=True)}
            arrays = self._fold_in_xla(late, {**self.given, **given}, orders, slow, disk, folds)
            results.update(zip((t.id for t in slow), arrays, strict=True))
        return list(jax.block_until_ready([results[t.id] for t in wanted]))

    def _fold_in_xla(
        self,
        steps: Sequence[Step],
        given: Mapping[int, Any],
        orders: Mapping[int, Order],
        wanted: Sequence[Tensor],
        disk: DiskCache,
        folds: Folds | None,
    ) -> list[jax.Array]:
        read = (*wanted, *(t for step in steps for t in step.inputs))
        sources = list({t.id: t for t in read if t.id in given}.values())

        def fold(*arrays: jax.Array) -> list[jax.Array]:
            values = {t.id: array for t, array in zip(sources, arrays, strict=True)}
            trace(steps, values)
            return [to_physical(values[t.id], orders[t.id]) for t in wanted]

        # A generated kernel packs for ops that were placed on the CPU, and runs only there.
        stays = self._device.platform == "cpu" or not generated_code(steps)
        device = self._device if stays else find_device("cpu")
        arrays = jax.block_until_ready(jax.device_put([given[t.id] for t in sources], device))
        for tensor in sources:
            release_pages(given[tensor.id])
        folds, key = {} if folds is None else folds, tuple(t.id for t in wanted)
        if key not in folds:
            lower, options = partial(jax.jit(fold).lower, *arrays), xla_options(device)
            folds[key] = artefacts.xla_executable(disk, lower, steps, device, options)
        return list(jax.block_until_ready(folds[key](*arrays)))


def _digest(array: Any) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
