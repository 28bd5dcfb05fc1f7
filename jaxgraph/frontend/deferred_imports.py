"""Import a library without a slow one that it names at its top, but seldom uses."""

import sys
import threading
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any


def import_deferring(library: str, slow: str) -> None:
    """`library` gets a stand-in for `slow`, which imports that at its first use.

    Nobody else keeps the stand-in. If the library needs more than functions to call later, this
    gives up, and leaves it to an ordinary import.
    """
    if library in sys.modules or slow in sys.modules:
        return
    stand_in = sys.modules[slow] = _StandIn(slow)
    try:
        with suppress(Exception):
            import_module(library)
    finally:
        stand_in.withdraw()
    if library not in sys.modules:
        for name in [name for name in sys.modules if name.startswith(f"{library}.")]:
            del sys.modules[name]


class _StandIn(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._importer: int | None = threading.get_ident()

    def withdraw(self) -> None:
        self._importer = None
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def __getattr__(self, name: str) -> Any:
        if self._importer == threading.get_ident():
            if name.startswith("__"):
                raise AttributeError(name)
            return lambda *args, **kwargs: getattr(self, name)(*args, **kwargs)
        self.withdraw()
        return getattr(import_module(self.__name__), name)
