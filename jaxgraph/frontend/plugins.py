"""A Python file of ops, rules or cases, as a value that can travel to a worker process."""

import sys
import threading
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

from jaxgraph.frontend.rules import Rule
from jaxgraph.graph import GraphError
from jaxgraph.graph.files import read_bytes
from jaxgraph.graph.limits import MAX_PLUGIN_BYTES

_lock = threading.RLock()
_loaded: dict["Plugin", types.ModuleType] = {}


@dataclass(frozen=True)
class Plugin:
    path: str
    source: bytes = field(repr=False)

    @classmethod
    def read(cls, path: str) -> "Plugin":
        source = read_bytes(Path(path), MAX_PLUGIN_BYTES)
        return cls(str(Path(path).resolve()), source)

    def load(self) -> tuple[Rule, ...]:
        """Run it, once. That registers its ops, and gives the rules among its global names."""
        values = vars(self.module()).values()
        return tuple(dict.fromkeys(x for x in values if isinstance(x, Rule)))

    def module(self) -> types.ModuleType:
        with _lock:
            if self not in _loaded:
                _loaded[self] = self._execute()
            return _loaded[self]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around its code. What that raises becomes a `GraphError` at the file's last line run."""
        folder = str(Path(self.path).parent)
        sys.path.append(folder)  # so that it can import the files beside it
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f":{frame.lineno}" for frame in frames if frame.filename == self.path]
            kind = "" if isinstance(error, GraphError) else f"{type(error).__name__}: "
            raise GraphError(f"{kind}{error}", source=self.path + "".join(lines[-1:])) from error
        finally:
            sys.path.remove(folder)

    def _execute(self) -> types.ModuleType:
        module = types.ModuleType(f"jaxgraph_plugin_{len(_loaded)}")
        module.__file__ = self.path
        sys.modules[module.__name__] = module  # dataclasses look their module up
        cloudpickle.register_pickle_by_value(module)  # no other process could import it
        with self.running():
            exec(compile(self.source, self.path, "exec"), vars(module))
        return module
