"""Show which ops each kernel holds, what goes through memory, and why a pattern was declined."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from rich.progress import track

from jaxgraph.cli import FAILED, print_error
from jaxgraph.cli.options import add_case_options, one_case
from jaxgraph.driver import values
from jaxgraph.driver.bench.inquiry import Inquiry
from jaxgraph.driver.explain.listings import STAGES, emit
from jaxgraph.driver.run.given import case_graph
from jaxgraph.driver.status import Verdict
from jaxgraph.graph import GraphError, Tensor
from jaxgraph.graph.errors import blame
from jaxgraph.report.explain.dot import check_dot_target, to_dot, write_dot
from jaxgraph.report.explain.page import to_html
from jaxgraph.report.explain.record import to_record
from jaxgraph.report.explain.tree import print_explanation
from jaxgraph.report.files import require_writable, write_output
from jaxgraph.report.listeners import listen_as_environment_asks
from jaxgraph.report.text import make_console


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_options(parser)
    add = parser.add_argument
    add("--profile", action="store_true", help="time each kernel, and set it against the roofline")
    add("--ablate", action="store_true", help="cut each fused edge in turn, and time the loss")
    add("--edges", metavar="ID[+ID]", help="ablate only these tensors")
    add("--emit", choices=STAGES, help="print this stage of the compile instead of the tree")
    add("--dot", metavar="FILE", help="write Graphviz records; FILE.svg or FILE.png draws them")
    add("--html", metavar="FILE", help="write a page; this profiles, and times the baselines")
    add("--json", metavar="FILE", help="write all of it as JSON")
    parser.description = f"{__doc__}\n\nA FILE of - is standard output."


def run(args: argparse.Namespace) -> int:
    outputs = {"--dot": args.dot, "--html": args.html, "--json": args.json}
    outputs["--emit"] = args.emit and "-"
    require_writable(outputs)
    if args.dot:
        check_dot_target(Path(args.dot))
    with blame(source="--edges"):
        edges = [values.count(each) for each in args.edges.split("+")] if args.edges else []
    case = one_case(args)
    listen_as_environment_asks()
    notes: list[str] = []
    profile, ablate = args.profile or bool(args.html), edges or args.ablate
    settings = replace(case.settings, baselines=bool(args.html))
    text = sys.stderr if "-" in outputs.values() else sys.stdout
    with redirect_stdout(text):  # for verbose lines
        try:
            inquiry = Inquiry(case_graph(case, notes), settings, notes=notes)
        except Verdict as verdict:
            print_error(GraphError(verdict.message, source=case.name))
            return FAILED
        explanation = inquiry.explain(case.name, profile, ablate, _with_progress)

    if args.emit:
        sys.stdout.write(emit(inquiry.executable, args.emit))
    if not args.emit or args.profile or ablate:
        print_explanation(make_console(text), explanation)
    if args.json:
        write_output(args.json, json.dumps(to_record(explanation), indent=1) + "\n")
    if args.html:
        write_output(args.html, to_html(explanation))
    if args.dot == "-":
        sys.stdout.write(to_dot(explanation))
    elif args.dot:
        write_dot(explanation, Path(args.dot))
    return 0


def _with_progress(edges: Sequence[Tensor]) -> Iterable[Tensor]:
    console = make_console(sys.stderr)
    if not console.is_terminal:
        return edges
    # Drawing in a thread would compete with the timings for a core.
    return track(edges, "cutting edges", console=console, transient=True, auto_refresh=False)
