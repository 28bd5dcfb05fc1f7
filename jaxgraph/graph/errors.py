"""The one error that users see."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol


class BlamedOp(Protocol):
    """What a message shows of an `Op`."""

    @property
    def id(self) -> int: ...
    @property
    def kind(self) -> str: ...
    @property
    def inputs(self) -> Sequence[Any]: ...


class GraphError(Exception):
    """A refusal of a user's graph or input: where, why, and what to do about it."""

    def __init__(
        self, cause: str, *, hint: str = "", op: BlamedOp | None = None, source: str = ""
    ) -> None:
        super().__init__(cause)
        self.cause, self.hint, self.op, self.source = cause, hint, op, source

    def __str__(self) -> str:
        place = [self.source, f"op {self.op.id} ({self.op.kind})" if self.op else ""]
        lines = [": ".join(part for part in [*place, self.cause] if part)]
        if self.op:
            lines += [f"  input {n}  tensor {t.id}  {t.type}" for n, t in enumerate(self.op.inputs)]
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


@contextmanager
def blame(*, op: BlamedOp | None = None, source: str = "") -> Iterator[None]:
    """Name the op or file in any `GraphError` that passes through without one."""
    try:
        yield
    except GraphError as error:
        error.op, error.source = error.op or op, error.source or source
        raise


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint that names the choice closest to a misspelt word, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    closest = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=1, cutoff=0.7)
    return f"did you mean {by_lower_case[closest[0]]}?" if closest else ""
