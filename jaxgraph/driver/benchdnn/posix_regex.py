r"""POSIX basic regular expressions, as `grep` reads them: `a\|b`, `a\+` and `\(a\)`."""

import re
import string
from functools import lru_cache

from jaxgraph.graph import GraphError

_TOKEN = re.compile(
    r"\[(?P<negated>\^?+)(?P<members>\]?+(?:\[:\w*:\]|[^\]])*+)\]|\\\{(?P<bounds>[0-9,]+)\\\}|\\?.",
    re.DOTALL,
)
_MEMBER = re.compile(r"\[:(?P<name>\w*):\]|(?P<first>.)(?:-(?P<last>.))?", re.DOTALL)
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "digit": "0-9",
    "xdigit": "0-9A-Fa-f",
    "lower": "a-z",
    "upper": "A-Z",
    "blank": r" \t",
    "space": r"\s",
    "cntrl": r"\0-\x1f\x7f",
    "graph": "!-~",
    "print": " -~",
    "punct": re.escape(string.punctuation),
}
_ESCAPES = {
    **{rf"\{letter}": rf"\{letter}" for letter in "wWsSbB"},
    **{rf"\{digit}": rf"(?:\{digit})" for digit in "123456789"},
    r"\<": r"\b(?=\w)",
    r"\>": r"\b(?<=\w)",
    ".": ".",
}


@lru_cache(maxsize=16)
def compile_basic(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(_translated(pattern))
    except (re.error, OverflowError, RecursionError) as error:
        cause = error.msg if isinstance(error, re.error) else "it is too large"
        raise GraphError(f"{pattern!r} is not a basic regular expression: {cause}") from None


def _translated(pattern: str) -> str:
    groups: list[list[str]] = [[]]  # the pieces so far of each open group
    for token in _TOKEN.finditer(pattern):
        text, pieces = token[0], groups[-1]
        previous = pieces[-1] if pieces else "|"
        if text == r"\(":
            groups.append([])
        elif text == r"\)" and len(groups) > 1:
            groups.pop()
            groups[-1].append(f"({''.join(pieces)})")
        elif text in (r"\)", r"\{", "[", "\\"):
            raise re.error(f"unmatched {text}")
        elif (token["bounds"] or text in ("*", r"\+", r"\?")) and previous not in ("|", "^"):
            repeat = f"{{{token['bounds']}}}" if token["bounds"] else text[-1]
            pieces[-1] = f"(?:{previous}){repeat}"  # bare, `*?` and `*+` are Python's own
        elif token["bounds"]:
            raise re.error("nothing to repeat")
        elif token["members"] is not None:
            pieces.append(f"[{token['negated']}{_MEMBER.sub(_member, token['members'])}]")
        elif text == r"\|" or _is_anchor(token, starts_branch=previous == "|"):
            pieces.append(text[-1])
        else:
            pieces.append(_ESCAPES.get(text, re.escape(text[-1])))
    if len(groups) > 1:
        raise re.error(r"unmatched \(")
    return "".join(groups[0])


def _is_anchor(token: re.Match[str], starts_branch: bool) -> bool:
    ends_branch = token.string[token.end() :][:2] in ("", r"\|", r"\)")
    return (token[0] == "^" and starts_branch) or (token[0] == "$" and ends_branch)


def _member(member: re.Match[str]) -> str:
    if member["name"] is None:
        return "-".join(re.escape(end) for end in (member["first"], member["last"]) if end)
    if member["name"] not in _CLASSES:
        raise re.error(f"unknown class {member[0]}")
    return _CLASSES[member["name"]]
