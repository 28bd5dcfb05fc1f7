"""Write a model as a graph file, OUT.json, with its weights in OUT.safetensors.

Open axes need sizes, from --dim. If oneDNN has all the model's kinds, it reads the result too.
"""

import argparse
from pathlib import Path

from jaxgraph.cli.options import add_case_options, one_case
from jaxgraph.driver.run.given import graph_for
from jaxgraph.frontend.for_onednn import for_onednn, other_kinds
from jaxgraph.graph import GraphError, value_files
from jaxgraph.graph.serialize import save
from jaxgraph.graph.templates import NeedsInput
from jaxgraph.report.text import counted, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_options(parser)
    parser.usage = "%(prog)s [OPTION]... MODEL.onnx OUT.json"


def run(args: argparse.Namespace) -> int:
    files = [n for n, word in enumerate(args.words) if word.lower().endswith(".json")]
    if not files or len(args.words) < 2 or args.words[files[-1]].startswith("-"):
        hint = "write jaxgraph convert MODEL.onnx OUT.json"
        raise GraphError("it takes a model, and a file that ends in .json", hint=hint)
    out = args.words.pop(files[-1])
    notes: list[str] = []
    case = one_case(args)
    try:
        graph = for_onednn(graph_for(case, case.settings.input_files, notes, for_any_values=True))
    except NeedsInput as error:
        error.hint = "a graph file has fixed shapes; the other commands take the model itself"
        raise
    save(graph, out)
    weights = f", and {value_files.path_beside(Path(out))}" if graph.carried else ""
    if lacking := other_kinds(graph):
        notes.append(f"oneDNN cannot run it, since it lacks {', '.join(lacking)}")
    for line in (f"wrote {out}, with {counted(len(graph.ops), 'op')}{weights}", *notes):
        print(printable(line))
    return 0
