import pytest

from jaxgraph.driver.benchdnn.posix_regex import compile_basic
from jaxgraph.graph import GraphError


@pytest.mark.parametrize(
    ("pattern", "found_in", "not_in"),
    [
        ("sum+relu", "sum+relu", "summrelu"),
        (r"sum\+relu", "summrelu", "sum+relu"),
        (r"f32\|bf16", "bf16", "f16"),
        ("a|b", "a|b", "a"),
        ("(a)?{2}", "(a)?{2}", "aa"),
        (r"^\(ab\)\{2,3\}c\?$", "abab", "abc"),
        (r"\(.\)\10", "aa0", "ab0"),
        ("*a^$b", "*a^$b", "ab"),
        (r"x\|^*b$\|y", "*b", "b"),
        ("a*?", "?", "a"),
        (r"[]\[:digit:]x-z-]", "\\", "d"),
        ("[^[:alpha:]]", "a1", "ab"),
        (r"\<ic\w\>", "mb ic3", "mbic3"),
    ],
)
def test_patterns_read_as_for_grep(pattern, found_in, not_in):
    assert compile_basic(pattern).search(found_in) and not compile_basic(pattern).search(not_in)


@pytest.mark.parametrize("pattern", [r"\(a", r"a\)", "[a", "[]", "a\\", r"a\{2", "[[:x:]]", r"\1"])
def test_a_broken_pattern_is_refused(pattern):
    with pytest.raises(GraphError, match="not a basic regular expression"):
        compile_basic(pattern)
