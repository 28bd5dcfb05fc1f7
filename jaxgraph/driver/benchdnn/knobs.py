"""Every option that describes a case. A new one is a row here and a field of its target."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from jaxgraph.compiler import Options
from jaxgraph.driver import values
from jaxgraph.driver.benchdnn import graph_knobs
from jaxgraph.driver.benchdnn.conv import quantities, setup
from jaxgraph.driver.benchdnn.conv.buffers import read_buffers
from jaxgraph.driver.benchdnn.posix_regex import compile_basic
from jaxgraph.driver.benchdnn.template import parse_template
from jaxgraph.driver.cases import MODES
from jaxgraph.driver.timing.cold import parse_cold_cache
from jaxgraph.frontend.plugins import Plugin
from jaxgraph.graph import GraphError

DRIVERS = ("graph", "conv", "deconv")
# The parts of a repro line, in order. The driver follows the first, and the case the last.
Spot = Literal["front", "globals", "name", "filter"]
REPEATS = "\0"  # parts the values of an option that was given several times
_SUMMARY_BLOCKS = ("failures", "impl", "impl-csv", "perf-hints")


@dataclass(frozen=True)
class Knob:
    name: str
    metavar: str  # empty for a flag
    # The class and field that take the value: `Settings`, `compiler.Options`, the driver's own
    # (`Overrides` or `ConvSetup`), or none of them, as for what only chooses among cases.
    target: Literal["settings", "options", "problem", "none"]
    field: str
    parse: Callable[[str], Any]
    help: str
    default: str = ""  # left out of repro lines
    drivers: tuple[str, ...] = DRIVERS
    is_global: bool = False  # survives `--reset`
    takes_list: bool = True  # of alternatives, each of which makes a case
    spot: Spot | None = "name"  # None is left out of repro lines
    tidy: Callable[[str], str] = str  # how a repro line spells a valid value


def _mode(text: str) -> str:
    return values.choice("CP" if text.upper() == "PC" else text, MODES)


def _engine(text: str) -> str:
    if not re.fullmatch(r"(cpu|gpu)(:[0-9]{1,9})?", text.lower()):
        raise GraphError(f"{text!r} is not cpu, gpu, cpu:N or gpu:N")
    return text.lower()


def _places(text: str) -> dict[int, str]:
    return values.parse_by_id(text, _engine)


def _budget_ms(text: str) -> float:
    return min(max(values.number(text), 10.0), 60_000.0)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name for name in re.sub("[\"']", "", text).split(",") if name)


def _plugins(text: str) -> tuple[Plugin, ...]:
    return tuple(map(Plugin.read, dict.fromkeys(text.split(os.pathsep))))


def _repeated(text: str) -> tuple[str, ...]:
    return tuple(text.split(REPEATS))


def _ids(text: str) -> tuple[int, ...]:
    return tuple(values.count(each) for each in text.split("+"))


def _winograd(algorithm: str) -> bool | str:
    name = values.choice(algorithm.lower().removeprefix("convolution_"), ("direct", "wino", "auto"))
    return "always" if name == "wino" else name == "auto"


def parse_summary(text: str) -> set[str]:
    """The blocks to print after the last case."""
    blocks = {"failures", "impl"}
    for entry in filter(None, text.split("+")):
        name = values.choice(entry.removeprefix("no-"), _SUMMARY_BLOCKS)
        blocks = blocks - {name} if entry.startswith("no-") else blocks | {name}
    return blocks


def _threads(text: str) -> int | None:
    return Options(threads=values.count(text) or None).threads


def _one_of(*choices: str) -> Callable[[str], str]:
    return partial(values.choice, choices=choices)


def _type_names(text: str) -> str:
    types = setup.parse_types(text)
    names = (types.src, types.weights, types.dst)
    return ":".join(names if len(set(names)) > 1 else names[:1])


_single = partial(Knob, takes_list=False)
_front = partial(_single, is_global=True, spot="front")
_global = partial(_front, spot="globals")
_quiet = partial(_front, spot=None)
_graph = partial(Knob, drivers=("graph",))
_by_id = partial(_graph, tidy=graph_knobs.sorted_by_id)
_conv = partial(Knob, drivers=("conv", "deconv"))

# In the order of a repro line.
# fmt: off
KNOBS = (
    _front("mode", "C|P|CP|L|I|R|F|S|B", "settings", "mode", _mode,
           "check, time, both, list, compile, run, time fast, time once, compare two runs' bits",
           tidy=_mode),
    _front("kernels", "auto|xla", "options", "kernels", _one_of("auto", "xla"),
           "xla turns generated kernels off", "auto"),
    _front("plugin", "FILE.py", "options", "extensions", _plugins,
           "run a file of your own ops, rewrites and implementations"),
    _quiet("disk-cache", "BOOL", "options", "disk_cache", values.boolean,
           "keep compiled code for later processes, unless a compile time is reported", "true"),
    _front("seed", "N", "settings", "seed", values.count, "the seed of the inputs", "0"),
    _front("max-ms-per-prb", "MS", "settings", "max_ms", _budget_ms,
           "the time to spend timing each case", "3000"),
    _front("fix-times-per-prb", "N", "settings", "runs", values.count,
           "time exactly N runs instead", "0"),
    _front("allow-unimpl", "BOOL", "settings", "allow_unimpl", values.boolean,
           "UNIMPLEMENTED is no failure", "false"),
    _front("max-memory", "SIZE", "settings", "max_memory", values.byte_size,
           "skip a case that needs more; 0 is the free memory", "0"),
    _global("canonical", "BOOL", "none", "canonical", values.boolean,
            "print defaults too in a convolution's repro line", "false"),
    _global("engine", "cpu|gpu[:N]", "options", "engine", _engine, "the device", "cpu"),
    _global("mem-check", "BOOL", "settings", "check_memory", values.boolean,
            "false skips no case for its size", "true"),
    _global("cold-cache", "none|wei|all[+tlb[:SIZE]]", "settings", "cold_cache", parse_cold_cache,
            "rotate through copies of the constants, or of all buffers", "none"),
    _global("buffer-prefix", "PREFIX", "problem", "buffers", read_buffers,
            "read a convolution's inputs from PREFIX.ID.bin", drivers=("conv", "deconv")),
    _quiet("verbose", "N", "settings", "verbose", values.count, "also -v and -vN", "0"),
    _quiet("perf-template", "def|csv|TEXT", "settings", "perf_template", parse_template,
           "the form of benchdnn's perf rows", "def"),
    _quiet("summary", "[no-]failures|impl|impl-csv[+...]", "none", "summary", parse_summary,
           "the blocks that end benchdnn's output", "failures+impl"),
    _quiet("start", "N", "none", "start", values.count, "skip the cases before N", "0"),
    _quiet("repeats-per-prb", "N", "none", "repeats", values.count, "run each N times", "1"),
    _quiet("global-skip-impl", "A,B", "none", "skip_impl", _names,
           "as --skip-impl, overriding it and --impl"),
    _quiet("global-impl", "A,B", "none", "only_impl", _names, "as --impl, overriding both"),
    _quiet("global-match", "REGEX", "none", "global_match", compile_basic,
           "as --match, which holds as well"),

    _graph("mb", "N", "problem", "mb", values.count, "the batch size", "0"),
    _graph("dim", "NAME=N[+...]", "problem", "dims", graph_knobs.parse_dims,
           "sizes for an ONNX model's open axes; repeat it, or list sizes: batch=1,8"),
    _graph("input", "[KEY=]FILE", "settings", "input_files", _repeated,
           "also -i: your own data in the place of the fill; repeat it", takes_list=False,
           spot="filter"),
    _by_id("dt", "DT|ID:DT[+...]", "problem", "dtypes", graph_knobs.parse_dtypes,
           "the type of all tensors, or of some", "undef"),
    _by_id("op-kind", "OP:KIND[+...]", "problem", "op_kinds", graph_knobs.parse_op_kinds,
           "swap a unary or binary op; undef deletes it"),
    _by_id("tensor-property", "ID:P[+...]", "problem", "roles", graph_knobs.parse_roles,
           "undef, variable, constant or host_scalar"),
    _by_id("in-shapes", "ID:[SHAPE][*LAYOUT][+...]", "problem", "shapes",
           graph_knobs.parse_in_shapes, "new shapes and layouts, such as 0:2x64x7x7*acdb"),
    _by_id("op-attrs", "OP:NAME:VALUE[*NAME:VALUE][+...]", "problem", "op_attrs",
           graph_knobs.parse_op_attrs, "new attributes, such as 0:strides:2x2"),
    _graph("fit-scales", "BOOL", "problem", "fit_scales", values.boolean,
           "repeat per-channel scales to fit their axis, as any knob above does", "false"),
    _graph("alg", "direct|wino|auto", "options", "winograd", _winograd,
           "the convolution algorithm", "auto", tidy=str.lower),

    _conv("dir", "|".join(setup.DIRECTIONS), "problem", "direction", _one_of(*setup.DIRECTIONS),
          "forward, or a gradient; a final B is the bias", "FWD_B", tidy=str.upper),
    _conv("dt", "DT|SRC:WEI:DST", "problem", "types", setup.parse_types,
          "data types; also --cfg=u8s8u8", "f32", tidy=_type_names),
    _conv("bia-dt", "DT", "problem", "bias_type", setup.parse_bias_type, "add a bias of this type",
          "undef"),
    _conv("stag", "TAG", "problem", "src_tag", str, "the source's layout", "any"),
    _conv("wtag", "TAG", "problem", "weights_tag", str, "the weights' layout", "any"),
    _conv("dtag", "TAG", "problem", "dst_tag", str, "the result's layout", "any"),
    _conv("strides", "[SRC]:[WEI]:[DST]", "problem", "strides", setup.parse_strides,
          "layouts as strides, such as 75x1x15x3::"),
    _conv("alg", "direct|wino|auto", "options", "winograd", _winograd,
          "the algorithm", "direct", tidy=str.lower),
    _conv("attr", "TEXT", "problem", "old", setup.parse_old_attributes,
          "irmode, oscale and post_ops in the old spelling"),
    _conv("attr-oscale", "POLICY[:S]", "problem", "old", setup.parse_output_scale,
          "an output scale"),
    _conv("attr-scales", "ARG:POLICY[:S][:DT][+...]", "problem", "scales", quantities.parse_scales,
          "such as src:common:0.5+wei:per_oc"),
    _conv("attr-zero-points", "ARG:POLICY[:Z][:DT][+...]", "problem", "zero_points",
          quantities.parse_zero_points, "such as src:common:1"),
    _conv("attr-precomputed-reductions", "TEXT", "none", "reductions", setup.check_reductions,
          "UNIMPLEMENTED"),
    _conv("attr-post-ops", "OP[+...]", "problem", "post_ops", setup.parse_post_ops,
          "such as sum:0.5+relu+add:f32:per_oc"),

    Knob("attr-fpmath", "MODE[:BOOL]", "problem", "fpmath", graph_knobs.parse_fpmath,
         "strict, bf16, f16, tf32 or any; BOOL extends it to integers"),
    _conv("attr-rounding-mode", "ARG:MODE[+...]", "none", "rounding", setup.check_rounding,
          "environment; stochastic is UNIMPLEMENTED"),
    _conv("attr-dropout", "P[:SEED[:TAG]]", "none", "dropout", setup.check_dropout,
          "UNIMPLEMENTED unless P is 0"),
    _conv("mb", "N", "problem", "mb", values.count, "the batch size", "0", spot=None),
    Knob("threads", "N", "options", "threads", _threads, "CPU threads; 0 is all cores", "0"),
    Knob("attr-deterministic", "BOOL", "options", "deterministic", values.boolean,
         "the same bits in each run, as under --mode=B", "false"),
    Knob("expected-n-partitions", "N", "settings", "expected_partitions", values.count,
         "fail on any other count; 0 is off", "0"),
    Knob("expected-n-kernels", "N", "settings", "expected_kernels", values.count,
         "fail on any other number of launches; 0 is off", "0"),
    Knob("cut", "ID[+ID]", "options", "cuts", _ids, "end a partition at these tensors"),
    Knob("place", "OP:DEVICE[+...]", "options", "place", _places,
         "run these ops on other devices, such as 0:gpu+3:cpu:1", tidy=graph_knobs.sorted_by_id),
    _single("skip-impl", "A,B", "settings", "skip_impl", _names,
            "pass over implementations whose names contain one of these", spot="filter"),
    _single("impl", "A,B", "settings", "only_impl", _names, "pass over all the others instead",
            spot="filter"),
    _single("match", "REGEX", "none", "match", compile_basic,
            "keep cases whose repro line matches, as for grep", spot=None),
    _front("tune", "", "options", "tune", lambda _: True, "choose heavy kernels by timing them"),
    _front("no-tune", "", "options", "tune", lambda _: False, "not even on an unfamiliar CPU"),
    # After --alg, which it overrides.
    _front("no-winograd", "", "options", "winograd", lambda _: False, "never use Winograd"),
)
# fmt: on

# The knobs whose lists are walked first, outermost first. The rest follow in the order above.
OUTER_LOOPS = {
    "graph": (
        *("in-shapes", "op-attrs", "expected-n-partitions", "attr-fpmath", "op-kind"),
        *("tensor-property", "dt"),
    )
}
ALIASES = {"cfg": "dt"}
# Each pair sets one filter, so the later of the two counts.
LOCAL_FILTER, GLOBAL_FILTER = ("impl", "skip-impl"), ("global-impl", "global-skip-impl")
# These tune oneDNN's own machinery and cannot change a right result, so they are passed over.
WITHOUT_EFFECT = {
    *("allow-enum-tags-only", "attr-acc-mode", "attr-same-pd-check"),
    *("attr-scratchpad", "check-ref-impl", "cpu-isa-hints", "ctx-exe", "ctx-init"),
    *("execution-mode", "fast-ref", "fast-ref-gpu", "memory-kind", "mode-modifier"),
    *("num-streams", "stream-kind"),
}
BY_NAME = {knob.name: knob for knob in KNOBS}  # for what is the same under every driver
