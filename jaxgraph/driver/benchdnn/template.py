"""The grammar of `--perf-template`."""

import re

from jaxgraph.graph import GraphError

FIELD = re.compile(r"%(?P<stat>[-0+]?)(?P<unit>[KMG]?)(?P<name>[A-Za-z_][\w-]*)%")
OLD_FIELD = re.compile(r"%(?P<stat>[-0+]?)(?P<unit>[KMG]?)(?P<name>[dDnzOtcFp])(?![A-Za-z])")
OLD_NAMES = {
    "d": "desc",
    "D": "DESC",
    "n": "name",
    "z": "dir",
    "O": "ops",
    "t": "time",
    "c": "clocks",
    "F": "freq",
    "p": "flops",
}
_NAMES = {
    *("time", "clocks", "freq", "ops", "flops", "ibytes", "obytes", "iobytes", "bw"),
    *("cpdtime", "cptime", "ctime", "prb", "desc", "DESC", "idx", "driver", "engine", "impl"),
    *("name", "alg", "cfg", "dir", "dt", "sdt", "ddt", "bia_dt", "tag", "stag", "wtag", "dtag"),
    *("stat_tag", "attr", "axis", "group", "mb", "prop", "flags", "activation", "direction"),
    *("ctx-init", "ctx-exe"),
}
_CONV_TIMES = "%Gops%,%+ctime%,%-time%,%-Gflops%,%0time%,%0Gflops%"
_GRAPH_TEMPLATES = {
    "def": "perf,%engine%,%prb%,%-time%,%0time%",
    "csv": "perf,%engine%,%desc%,%-time%,%0time%",
}
_CONV_TEMPLATES = {
    "def": f"perf,%engine%,%impl%,%name%,%prb%,{_CONV_TIMES}",
    "csv": f"perf,%engine%,%impl%,%name%,%dir%,%sdt%,%stag%,%wtag%,%dtag%,%alg%,%attr%,%desc%,"
    f"{_CONV_TIMES}",
}


def is_old(template: str) -> bool:
    """Old templates have one-letter fields with no closing `%`."""
    return "%" not in OLD_FIELD.sub("", template)


def parse_template(template: str) -> str:
    if not is_old(template):
        for field in FIELD.finditer(template):
            if field["name"] not in _NAMES:
                raise GraphError(
                    f"unknown field {field[0]}", hint=f"choose from {', '.join(sorted(_NAMES))}"
                )
        if "%" in FIELD.sub("", template):
            raise GraphError("a % belongs to no field", hint="a field looks like %-Gflops%")
    return template


def resolve_template(template: str, driver: str) -> str:
    return (_GRAPH_TEMPLATES if driver == "graph" else _CONV_TEMPLATES).get(template, template)
