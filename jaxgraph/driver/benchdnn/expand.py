"""Turn one file or descriptor, and the options in force, into the cases of their cross product."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxgraph.compiler import Options
from jaxgraph.driver.benchdnn.conv.descriptor import parse_descriptor
from jaxgraph.driver.benchdnn.conv.problem import ConvProblem
from jaxgraph.driver.benchdnn.conv.setup import ConvSetup
from jaxgraph.driver.benchdnn.knobs import BY_NAME, KNOBS, OUTER_LOOPS, REPEATS, Knob, Spot
from jaxgraph.driver.cases import Case, GraphFile, GraphInPython, GraphRecipe, OnnxFile, Settings
from jaxgraph.driver.status import Status, Verdict
from jaxgraph.frontend.overrides import Overrides
from jaxgraph.graph import GraphError

Texts = Mapping[str, str]  # option values as typed, by knob name


@dataclass(frozen=True)
class Subject:
    """What a case is about: a graph file, `FILE.py:NAME`, or the text of a descriptor."""

    driver: str
    name: str
    content: bytes = b""
    error: GraphError | None = None  # why it cannot run
    stray_words: tuple[str, ...] = ()  # refused words before it, which belong in its repro line
    values: bytes = b""  # that the graph file was saved with
    is_python: bool = False
    model: Path | None = None  # an ONNX file, which has no `content`


def count_cases(given: Texts) -> int:
    """The most cases that `expand` makes of one subject."""
    lists = (text for name, text in given.items() if BY_NAME[name].takes_list)
    return _repeats(given) * math.prod(text.count(",") + 1 for text in lists)


def expand(subject: Subject, given: Texts, defaults: Texts, first_index: int) -> Iterator[Case]:
    """`defaults` are the command's, where they differ from the knobs' own."""
    knobs = {knob.name: knob for knob in KNOBS if subject.driver in knob.drivers}
    if misplaced := [name for name, text in given.items() if text and name not in knobs]:
        cause = f"--{misplaced[0]} does not apply under --{subject.driver}"
        words = tuple(f"--{name}={given[name]}" for name in misplaced)
        subject = replace(subject, error=subject.error or GraphError(cause), stray_words=words)
    lists = {
        name: given[name].split(",") if knobs[name].takes_list else [given[name]]
        for name in dict.fromkeys([*OUTER_LOOPS.get(subject.driver, ()), *knobs])
        if name in given and name in knobs
    }
    index = first_index
    for texts in itertools.product(*lists.values()):
        point = _Point(subject, knobs, dict(zip(lists, texts, strict=True)), defaults)
        if point.matches():
            for _ in range(_repeats(given)):
                yield point.case(index)
                index += 1


def _repeats(given: Texts) -> int:
    return max(int(given.get("repeats-per-prb") or 1), 1)


class _Point:
    """One value for each knob, parsed. A bad value fails the case, and no other."""

    def __init__(
        self, subject: Subject, knobs: Mapping[str, Knob], given: Texts, defaults: Texts
    ) -> None:
        self.subject, self.knobs = subject, knobs
        self.verdict: Verdict | None = None
        self.defaults = {name: defaults.get(name, knob.default) for name, knob in knobs.items()}
        if given.get("cut") or given.get("place"):  # benchdnn's one partition cannot hold
            self.defaults["expected-n-partitions"] = "0"
        self.texts = {name: given.get(name) or self.defaults[name] for name in knobs}
        self.fields: dict[str, dict[str, Any]] = {knob.target: {} for knob in KNOBS}
        if subject.error:
            self._refuse(subject.error)
        for name, knob in knobs.items():
            if self.texts[name]:
                self._parse(knob)
        self.canonical = self.fields["none"]["canonical"] and subject.driver != "graph"
        self.name = subject.name  # a descriptor is respelt once it has been read
        self.labels: dict[str, str] = {}
        self.problem = self._problem()

    def matches(self) -> bool:
        patterns = filter(None, map(self.fields["none"].get, ("match", "global_match")))
        found = all(pattern.search(" ".join(self._repro())) for pattern in patterns)
        return found or self.subject.error is not None  # no filter hides a broken batch file

    def case(self, index: int) -> Case:
        options = Options(**self.fields["options"])
        if self.fields["settings"].get("mode") == "B":
            options = replace(options, deterministic=True)
        settings = Settings(options=options, **self.fields["settings"])
        verdict = self.verdict
        if index < self.fields["none"]["start"]:
            verdict = Verdict(Status.SKIPPED, "Skip-start option hit")
        elif settings.mode == "L" and not self._is_bad():
            verdict = Verdict(Status.LISTED)
        knob_words = self._words("name")
        name = " ".join([*knob_words, self.name])
        labels = {key.replace("-", "_"): text for key, text in self.texts.items()} | self.labels
        labels.setdefault("desc", " ".join([*knob_words, self._last_word()]))
        labels.setdefault("DESC", labels["desc"])
        labels["attr"] = " ".join(word for word in knob_words if word.startswith("--attr"))
        driver = self.subject.driver
        return Case(index, driver, name, self._repro(), settings, self.problem, verdict, labels)

    def _parse(self, knob: Knob) -> None:
        text = self.texts[knob.name]
        try:
            self.fields[knob.target][knob.field] = knob.parse(text)
            self.texts[knob.name] = knob.tidy(text)
        except GraphError as error:
            error.source = f"--{knob.name}"
            self._refuse(error)
        except Verdict as verdict:
            self.verdict = self.verdict or verdict

    def _problem(self) -> GraphRecipe | None:
        subject, fields = self.subject, self.fields["problem"]
        if subject.driver == "graph":
            if self.verdict:
                return None
            dims = fields.pop("dims", {})
            if subject.model:
                return OnnxFile(subject.name, subject.model, Overrides(**fields), dims)
            if dims:
                hint = "use --in-shapes or --mb, and --reset after a model"
                self._refuse(GraphError("--dim is for the open axes of an ONNX model", hint=hint))
                return None
            if subject.is_python:
                return GraphInPython(subject.name, subject.content, Overrides(**fields))
            return GraphFile(subject.name, subject.content, Overrides(**fields), subject.values)
        try:
            descriptor = parse_descriptor(subject.name, deconv=subject.driver == "deconv")
        except GraphError as error:
            self._refuse(error)
            return None
        if "mb" in fields:
            descriptor = replace(descriptor, mb=fields.pop("mb") or descriptor.mb)
        self.name = descriptor.text(self.canonical)
        problem = ConvProblem(descriptor, ConvSetup(**fields))
        self.labels = problem.labels()
        if "types" not in fields:  # they were refused, so the setup has only the default
            self.labels |= dict.fromkeys(("cfg", "sdt", "ddt"), self.texts["dt"])
        return None if self.verdict else problem

    def _refuse(self, error: GraphError) -> None:
        """The first mistake is the verdict, even beside an absent feature."""
        if not self._is_bad():
            self.verdict = Verdict(Status.UNTESTED_FAILED, "Bad input", str(error), bad_input=True)

    def _is_bad(self) -> bool:
        return self.verdict is not None and self.verdict.bad_input

    def _repro(self) -> tuple[str, ...]:
        words = (
            *self._words("front"),
            f"--{self.subject.driver}",
            *self._words("globals"),
            *self.subject.stray_words,
            *self._words("name"),
            *self._words("filter"),
            self._last_word(),
        )
        return tuple(word for word in words if word)

    def _last_word(self) -> str:
        return f"--case={self.name}" if self.subject.driver == "graph" and self.name else self.name

    def _words(self, spot: Spot) -> list[str]:
        shown = [
            knob
            for name, knob in self.knobs.items()
            if knob.spot == spot and self.texts[name]
            if self.texts[name] != self.defaults[name] or (self.canonical and spot == "name")
        ]
        pairs = ((k, text) for k in shown for text in self.texts[k.name].split(REPEATS))
        return [f"--{k.name}={text}" if k.metavar else f"--{k.name}" for k, text in pairs]
