"""A quick share of the random programs; scripts/differential_jax.py runs any number."""

import jax
import jax.numpy as jnp
import pytest
from kernel_harness import needs_kernels
from random_programs import Program, indexing, judge, layers, random_program

import jaxgraph
from jaxgraph.kernels.cpu.runtime.code import Code


def made_of(block, **how):
    return Program(0, jnp.dtype("float32"), menu={block: 1}, **how)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_agrees_with_jax_jit(seed):
    program = random_program(seed)
    assert not judge(program, jaxgraph.jit).fault, str(program)


def test_a_seed_gives_one_program():
    first, again = random_program(7), random_program(7)
    texts = [str(jax.make_jaxpr(each.under(jax.jit))(*each.arguments)) for each in (first, again)]
    assert texts[0] == texts[1]


def one_element(x, change):
    return x.at[(0,) * x.ndim].set(change(x[(0,) * x.ndim]))


# The type of the results that it spoils, how, and what the judge should say.
FAULTS = {
    "a gain": (jnp.floating, lambda x: x * 1.0001, "largest error"),
    "one element": (jnp.floating, lambda x: one_element(x, lambda y: y + 1e-3), "largest error"),
    "a NaN": (jnp.floating, lambda x: one_element(x, lambda _: jnp.nan), "has nan"),
    "a type": (jnp.floating, lambda x: x.astype(jnp.bfloat16), "is bfloat16"),
    "a weak type": (jnp.floating, lambda x: jnp.broadcast_to(1.0, x.shape), "is weak"),
    "an integer": (jnp.integer, lambda x: one_element(x, lambda y: y + 1), "1 wrong"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_judge_sees_a_wrong_result(name):
    kind, spoil, complaint = FAULTS[name]

    def faulty_jit(function):
        def spoilt(x):
            return spoil(x) if jnp.issubdtype(x.dtype, kind) else x

        return jax.jit(lambda *arguments: jax.tree.map(spoilt, function(*arguments)))

    assert complaint in judge(made_of(indexing.integers), faulty_jit).fault


@needs_kernels
def test_the_judge_sees_a_fault_in_the_kernels_of_a_gradient(monkeypatch):
    call = Code.call
    monkeypatch.setattr(Code, "call", lambda *given: [x * 1.0001 for x in call(*given)])
    assert "largest error" in judge(made_of(layers.dense, transform="vjp"), jaxgraph.jit).fault
