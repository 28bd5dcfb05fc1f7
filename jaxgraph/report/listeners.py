"""Hook the verbose printer and the dumper to the compiler, as the environment asks."""

import os
import threading

from jaxgraph.compiler import events
from jaxgraph.compiler.execution import watching

_VARIABLES = ("JAXGRAPH_VERBOSE", "JAXGRAPH_VERBOSE_TIMESTAMP", "JAXGRAPH_GRAPH_DUMP")
_lock = threading.Lock()
_applied = ("", "", "")


def listen_as_environment_asks() -> None:
    """Cheap while the variables stay the same. An unused listener stays off: it slows runs."""
    global _applied
    settings = verbose, timestamps, dump = tuple(os.environ.get(name, "") for name in _VARIABLES)
    if settings == _applied:  # without the lock, which a fork could leave held
        return
    # Only now, since they import much that a compile does without.
    from jaxgraph.report.dumps import Dumper
    from jaxgraph.report.verbose import VerbosePrinter

    with _lock:
        printer, dumper = VerbosePrinter(verbose, timestamps == "1"), Dumper(dump)
        others = [each for each in events.listeners if not isinstance(each, VerbosePrinter)]
        events.listeners[:] = [*others, printer] if printer.kinds else others
        watchers = [each for each in watching.watchers if not isinstance(each, Dumper)]
        watching.watchers[:] = [*watchers, dumper] if dumper.modes else watchers
        _applied = verbose, timestamps, dump
