"""The graphs that come with the package."""

from functools import cache
from pathlib import Path

from jaxgraph.graph.errors import GraphError, suggest


@cache
def cases_folder() -> Path:
    """A wheel holds the cases inside the package; a checkout, beside it."""
    package = Path(__file__).resolve().parent.parent
    return package / "cases" if (package / "cases").is_dir() else package.parent / "cases"


def shipped_cases() -> dict[str, Path]:
    """Each case by its name, such as `layers/attention`."""
    folder = cases_folder()
    paths = sorted(folder.rglob("*.json"))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def find_case(name: str) -> Path:
    """A shipped case, with or without its folder and `.json`."""
    cases = shipped_cases()
    cases |= {path.stem: path for path in cases.values()}
    name = name.removesuffix(".json")
    if name not in cases:
        raise GraphError("no such file or shipped case", hint=suggest(name, cases))
    return cases[name]
