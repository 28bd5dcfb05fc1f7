from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from jaxgraph import compiler
from jaxgraph.frontend import Builder
from jaxgraph.graph import GraphError
from jaxgraph.ops import OPS
from jaxgraph.ops.registry import op


@pytest.fixture
def restored_registry():
    before = set(OPS)
    yield
    for kind in set(OPS) - before:
        del OPS[kind]


def test_a_function_becomes_an_op(restored_registry):
    @op("ScaledSine")
    def scaled_sine(x, shift=None, *, factor=2.0):
        return factor * jnp.sin(x).sum(-1)

    b = Builder("bf16")
    y = b.op("ScaledSine", b.input("x", [3, 2]), factor=3)
    assert y.tensor.type == "bf16[3]"
    x = np.ones((3, 2), y.dtype.numpy)
    result = np.float32(compiler.compile(b.build())({0: x})[y.id])
    np.testing.assert_allclose(result, 6 * np.sin(1), rtol=2**-8)


@pytest.mark.parametrize("kind", ["ReLU", "End", "not a name"])
def test_a_taken_or_odd_name_is_refused(kind):
    with pytest.raises(GraphError, match="cannot register"):
        op(kind)(lambda x: x)


def describe(name, attribute):
    if attribute.required:
        return f"`{name}`!"
    default = attribute.default
    if default is None or default == ():
        return f"`{name}`"
    return f"`{name}`={int(default) if isinstance(default, bool) else default}"


def table_row(spec):
    names = [name.removesuffix("_input") for name in spec.operands]
    inputs = ", ".join(name + "?" * (n >= spec.min_inputs) for n, name in enumerate(names))
    inputs += "..." * (spec.max_inputs > len(names))
    attrs = ", ".join(describe(name, attribute) for name, attribute in spec.attrs.items())
    return f"| {spec.kind} | {inputs} | {attrs} |"


def test_the_documented_table_is_in_step():
    text = (Path(__file__).parents[2] / "docs/ops.md").read_text(encoding="utf-8")
    documented = text.partition("## Kinds")[2].partition("\n## ")[0]
    specs = [s for _, s in sorted(OPS.items()) if s.traits.built_in]
    rows = [line for line in documented.splitlines() if line.startswith("| ")]
    assert rows[1:] == [table_row(spec) for spec in specs]
    choices = {c for spec in specs for a in spec.attrs.values() for c in a.choices}
    assert not {choice for choice in choices if f"`{choice}`" not in text}
