"""What a user may choose about a compile."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal

from jaxgraph.compiler.cache.disk import NO_CACHE, DiskCache, user_cache
from jaxgraph.frontend.plugins import Plugin
from jaxgraph.frontend.rules import Rule
from jaxgraph.graph import Graph, GraphError
from jaxgraph.kernels.machine import core_count

MAX_THREADS = 1024


@dataclass(frozen=True)
class Options:
    engine: str = "cpu"
    policy: Literal["fusion", "debug"] = "fusion"
    kernels: Literal["auto", "xla"] = "auto"
    winograd: bool | Literal["always"] = True
    threads: int | None = None  # for each generated kernel; None is all that the process may use
    tune: bool | None = None  # time the leading candidates; None does so on an unfamiliar CPU
    deterministic: bool = False  # no tuning by default, nor GPU algorithms whose sums vary
    cuts: Collection[int] = ()  # tensors at which a partition must end
    place: Mapping[int, str] = field(default_factory=dict)  # op id -> engine, if not `engine`
    extensions: Sequence[Rule | Plugin] = ()
    disk_cache: bool = False
    cache_bytes: int = 2 << 30  # what a program's signatures, other than the newest, may hold

    def __post_init__(self) -> None:
        for name, allowed in (
            ("policy", ("fusion", "debug")),
            ("kernels", ("auto", "xla")),
            ("winograd", (True, False, "always")),
            ("tune", (True, False, None)),
        ):
            if (value := getattr(self, name)) not in allowed:
                choices = ", ".join(map(repr, allowed))
                raise GraphError(f"unknown {name} {value!r}", hint=f"choose from {choices}")
        is_count = isinstance(self.threads, Integral) and 1 <= int(self.threads) <= MAX_THREADS
        if self.threads is not None and not is_count:
            hint = f"give a whole number from 1 to {MAX_THREADS}, or leave it out for all cores"
            raise GraphError(f"threads is {self.threads!r}", hint=hint)
        given = self.extensions
        if not isinstance(given, Sequence) or not all(isinstance(x, Rule | Plugin) for x in given):
            hint = "make them with @jaxgraph.rewrite(pattern) or @jaxgraph.implementation(pattern)"
            raise GraphError("extensions must be a list of rules", hint=hint)

    @property
    def rules(self) -> list[Rule]:
        """The extensions, each plugin being run and replaced by the rules in it."""
        groups = (x.load() if isinstance(x, Plugin) else [x] for x in self.extensions)
        return [rule for group in groups for rule in group]

    @property
    def thread_count(self) -> int:
        return int(self.threads or core_count())

    @property
    def disk(self) -> DiskCache:
        return user_cache() if self.disk_cache else NO_CACHE

    def validate(self, graph: Graph) -> None:
        """Refuse cuts and placements that name nothing in `graph`."""
        for tensor_id in self.cuts:
            if tensor_id not in graph.producers or not graph.consumers[tensor_id]:
                raise GraphError(
                    f"cannot cut at tensor {tensor_id}: it does not lie between two ops",
                    hint="name a tensor that one op writes and another reads",
                    source=graph.source,
                )
        if unknown := self.place.keys() - {op.id for op in graph.ops}:
            raise GraphError(f"cannot place op {min(unknown)}: no such op", source=graph.source)
