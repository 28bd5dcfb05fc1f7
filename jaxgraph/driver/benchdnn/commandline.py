"""benchdnn's command line: words, read left to right, set options and name cases."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from jaxgraph.driver.benchdnn import batch, graph_knobs
from jaxgraph.driver.benchdnn.conv.descriptor import looks_like_descriptor
from jaxgraph.driver.benchdnn.expand import Subject, Texts, count_cases, expand
from jaxgraph.driver.benchdnn.knobs import (
    ALIASES,
    BY_NAME,
    DRIVERS,
    GLOBAL_FILTER,
    LOCAL_FILTER,
    REPEATS,
    WITHOUT_EFFECT,
)
from jaxgraph.driver.cases import Case
from jaxgraph.graph import GraphError, limits, onnx_files, value_files
from jaxgraph.graph.errors import suggest
from jaxgraph.graph.files import read_bytes

_SUBJECTS = ("", "case", "batch")  # the first is a bare word
_NO_CODE, _ONLY_HERE = "a batch file cannot run code", "name it on the command line"


class UnknownOption(GraphError):
    """benchdnn gives this mistake an exit code of its own."""


class TooLarge(GraphError):
    """A sweep past a limit. Unlike other mistakes in a batch file, this one stops the command."""


class Word(NamedTuple):
    name: str  # of the option; empty for a bare word
    value: str
    text: str


@dataclass
class CommandLine:
    """The cases that some words ask for. A mistake in a batch file becomes a failed case."""

    defaults: Texts = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # options after the last case
    names_cases: bool = False  # even if a batch file has only options, or --match keeps none
    summary: str = ""  # the last --summary, which holds for the whole run
    saw_unknown_option: bool = False

    def __post_init__(self) -> None:
        self._driver = ""
        self._given: dict[str, str] = {}
        self._final: dict[str, str] = {}
        self._refused: list[tuple[str, GraphError]] = []  # these fail the next case
        self._lookup = batch.Lookup()
        self._contents: dict[Path, tuple[bytes, bytes]] = {}  # a graph file, and its values
        self._open_batches: list[Path] = []
        self._batch_reads = self._batch_words = self._case_count = 0
        # Making a case is slow, so all are counted before the first is made.
        self._subjects: list[tuple[Subject, Texts]] = []

    def read(
        self, texts: Sequence[str], *, otherwise: Sequence[str] = (), strict_order: bool = False
    ) -> CommandLine:
        """`otherwise` names the cases to take if `texts` names none.

        Options after the last case apply to every case, or with `strict_order` to none.
        """
        words = list(_words(texts))
        if not any(word.name in _SUBJECTS for word in words):
            words += _words(otherwise)
        end = max((n + 1 for n, word in enumerate(words) if word.name in _SUBJECTS), default=0)
        self.names_cases = end > 0
        for word in words[end:]:
            self._take(word)
        trailing = self._given
        if strict_order:
            self.ignored = [word.text for word in words[end:] if word.name != "summary"]
            self._driver = ""
        else:
            self._final = trailing
        self._given = {}
        for word in words[:end]:
            self._take(word)
        self.summary = (self._given | trailing).get("summary", "")
        for subject, given in self._subjects:
            self.cases += expand(subject, given, self.defaults, len(self.cases))
        return self

    def _take(self, word: Word) -> None:
        if word.name == "batch":
            self._read_batch(word.value)
        elif word.name in _SUBJECTS:
            self._add(self._subject(word))
        elif word.name == "reset":
            self._reset()
        elif word.name in DRIVERS:
            if self._driver not in ("", word.name):
                self._reset()
            self._driver = word.name
        elif word.name in BY_NAME:
            self._set(word)
        elif word.name not in WITHOUT_EFFECT:
            self.saw_unknown_option = True
            known = [f"--{name}" for name in (*BY_NAME, *DRIVERS, "case", "batch", "reset")]
            hint = suggest(f"--{word.name}", known) or "--help lists the options"
            raise UnknownOption(f"unknown option {word.text}", hint=hint)

    def _set(self, word: Word) -> None:
        knob, before = BY_NAME[word.name], self._given.get(word.name, "")
        try:
            if word.name == "plugin" and self._open_batches:
                raise GraphError(_NO_CODE, hint=_ONLY_HERE)
            if not knob.takes_list and word.value:
                knob.parse(word.value)
            if knob.metavar and word.text == f"--{word.name}" and not word.value:
                raise GraphError(f"needs a value: {knob.metavar}")
            if word.name == "max-ms-per-prb" and self._given.get("mode", "").upper() == "F":
                raise GraphError("mode F has a budget of its own", hint="use --mode=P")
            is_graph_type = word.name == "dt" and self._driver == "graph"
            if is_graph_type and _mixes_forms(before, word.value):
                raise GraphError("both of its forms are in force", hint="put --reset between them")
            value = _added_up(word.name, before, word.value)
        except GraphError as error:
            error.source = ": ".join(filter(None, [f"--{word.name}", error.source]))
            raise
        for rivals in (LOCAL_FILTER, GLOBAL_FILTER):
            if word.name in rivals:
                self._given |= dict.fromkeys(rivals, "")
        self._given[word.name] = value

    def _reset(self) -> None:
        self._fail_refused_words()
        self._given = _only_global(self._given)

    def _read_batch(self, name: str) -> None:
        path = self._lookup.find_batch(name)
        if path.resolve() in self._open_batches:
            raise GraphError("the batch file includes itself", source=name)
        self._batch_reads += 1
        self._require(self._batch_reads, limits.MAX_BATCH_READS, "batch files")
        texts = batch.read_words(path)
        self._batch_words += len(texts)
        self._open_batches.append(path.resolve())
        self._require(len(self._open_batches), limits.MAX_BATCH_DEPTH, "nested batch files")
        self._require(self._batch_words, limits.MAX_BATCH_WORDS, "words in batch files")
        for word in _words(texts):
            try:
                self._take(word)
            except TooLarge:
                raise
            except GraphError as error:
                error.source = ": ".join(filter(None, [name, error.source]))
                self._refused.append((word.text, error))
                if word.name in _SUBJECTS:
                    self._fail_refused_words()
        self._fail_refused_words()
        self._open_batches.pop()

    def _subject(self, word: Word) -> Subject:
        if not word.name and self._driver in ("conv", "deconv"):
            return Subject(self._driver, word.value)
        try:
            if file := batch.python_file(word.value):
                return self._python_subject(word.value, file)
            if onnx_files.is_model(word.value):
                model, name = self._lookup.find_model(word.value)
                return Subject("graph", name, model=model)
            if not word.name and not self._driver and looks_like_descriptor(word.value):
                return Subject("conv", word.value)
            path, name = self._lookup.find_case(word.value)
            if path not in self._contents:
                self._contents[path] = value_files.read_both(path)
        except GraphError as error:
            return Subject("graph", word.value, error=error)
        content, values = self._contents[path]
        return Subject("graph", name, content, values=values)

    def _python_subject(self, name: str, file: Path) -> Subject:
        if self._open_batches:
            raise GraphError(_NO_CODE, hint=_ONLY_HERE, source=name)
        return Subject("graph", name, read_bytes(file, limits.MAX_PLUGIN_BYTES), is_python=True)

    def _add(self, subject: Subject) -> None:
        if self._refused:
            texts, errors = zip(*self._refused, strict=True)
            subject = replace(subject, error=errors[0], stray_words=texts)
            self._refused = []
        given = self._given | self._final
        overriding = [given.get(name, "") for name in GLOBAL_FILTER]
        if any(overriding):
            given.update(zip(LOCAL_FILTER, overriding, strict=True))
        self._case_count += count_cases(given)
        self._require(self._case_count, limits.MAX_CASES, "cases", subject.name)
        self._subjects.append((subject, given))

    def _require(self, count: int, limit: int, things: str, case: str = "") -> None:
        if count > limit:
            source = str(self._open_batches[-1]) if self._open_batches else case
            raise TooLarge(f"more than {limit:,} {things}", hint="split the sweep", source=source)

    def _fail_refused_words(self) -> None:
        """No case followed them, so they make a failed case of their own."""
        if self._refused:
            given, self._given = self._given, _only_global(self._given)
            self._add(Subject(self._driver or "graph", ""))
            self._given = given


def _words(texts: Iterable[str]) -> Iterator[Word]:
    """An option's value follows `=`, or is the next word."""
    pending = list(texts)[::-1]
    while pending:
        text = re.sub(r"^-i(?=$|=)", "--input", pending.pop())
        if not text.startswith("-"):
            yield Word("", text, text)
        elif match := re.fullmatch(r"-(v+)([0-9]*)|--verbose", text):
            yield Word("verbose", match[2] or str(len(match[1] or "v")), text)
        else:
            name, equals, value = text.removeprefix("--").partition("=")
            name = ALIASES.get(name, name) or text
            is_flag = name in BY_NAME and not BY_NAME[name].metavar
            takes_value = (name in BY_NAME and not is_flag) or name in _SUBJECTS
            if takes_value and not equals and pending and not pending[-1].startswith("--"):
                value = pending.pop()
                text = f"{text}={value}"
            yield Word(text if is_flag and equals else name, "on" if is_flag else value, text)


def _added_up(name: str, before: str, now: str) -> str:
    """Most options replace their earlier value, but a few may be repeated."""
    if name == "dim" and now:
        return graph_knobs.merged_dims(before, now)
    separator = {"plugin": os.pathsep, "input": REPEATS}.get(name)
    return f"{before}{separator}{now}" if separator and before and now else now


def _only_global(given: Texts) -> dict[str, str]:
    return {name: text for name, text in given.items() if BY_NAME[name].is_global}


def _mixes_forms(before: str, now: str) -> bool:
    forms = {":" in text for text in (before, now) if text not in ("", "undef")}
    return len(forms) > 1
