"""The options of every command that takes cases."""

import argparse
from collections.abc import Callable

from jaxgraph.cli.devices import cpu_devices_needed, provide_cpu_devices
from jaxgraph.driver.benchdnn.commandline import CommandLine
from jaxgraph.driver.benchdnn.knobs import KNOBS, Knob
from jaxgraph.driver.cases import Case
from jaxgraph.driver.environment import size_thread_pool
from jaxgraph.graph import GraphError

_CHOOSING = """choosing cases:
  CASE, --case=CASE     a oneDNN Graph JSON file, or the name of a shipped case
  MODEL.onnx            an ONNX model; hf:OWNER/NAME[/FILE.onnx] is one on huggingface.co
  FILE.py:NAME          a JAX function with its arguments, or a graph, from a Python file
  --batch=FILE          read more words from FILE
  --graph               graph files follow
  --conv, --deconv      descriptors follow, such as mb2ic3ih224oc64kh7sh2ph3
  --reset               restore every knob and filter to its default"""
_SECTIONS: dict[str, Callable[[Knob], bool]] = {
    "global options": lambda knob: knob.is_global,
    "filters, until --reset": lambda knob: not (knob.is_global or knob.takes_list),
    "knobs (A,B runs both)": lambda knob: knob.takes_list and "graph" in knob.drivers,
    "knobs under --conv and --deconv": lambda knob: knob.takes_list and "graph" not in knob.drivers,
}
_HELP_COLUMN = 24


def add_case_options(parser: argparse.ArgumentParser) -> None:
    """Words that `parser` does not know reach the command, in order, as `args.words`."""
    parser.set_defaults(words=())
    parser.usage = "%(prog)s [OPTION | CASE]..."
    sections = [
        "\n".join([f"{title}:", *(_help_line(knob) for knob in KNOBS if belongs(knob))])
        for title, belongs in _SECTIONS.items()
    ]
    parser.epilog = "\n\n".join([_CHOOSING, *sections])


def one_case(args: argparse.Namespace) -> Case:
    """For a command that takes a single case: see its `.graph(notes)` and `.settings.options`."""
    cases = CommandLine().read(args.words).cases
    if len(cases) != 1:
        raise GraphError(f"this command takes one case, and was given {len(cases)}")
    provide_cpu_devices(cpu_devices_needed(cases))
    size_thread_pool(cases[0].settings.options.threads)
    return cases[0]


def _help_line(knob: Knob) -> str:
    option = f"  --{knob.name}={knob.metavar}" if knob.metavar else f"  --{knob.name}"
    if len(option) > _HELP_COLUMN - 2:
        option += "\n" + " " * _HELP_COLUMN
    default = f" ({knob.default})" if knob.default not in ("", "0", "undef") else ""
    return f"{option:{_HELP_COLUMN}}{knob.help}{default}"
