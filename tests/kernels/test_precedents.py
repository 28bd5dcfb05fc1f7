"""Layers that look the same are matched once, and get the steps that matching would give."""

import dataclasses
from unittest import mock

from kernel_harness import assert_kernel, needs_kernels, planning_for, ragged, seeded

from jaxgraph import Builder
from jaxgraph.compiler import Options
from jaxgraph.compiler.planning.plan import make_plan
from jaxgraph.kernels import planner, precedents
from jaxgraph.kernels.cpu.runtime.jit import UNOPTIMISED
from jaxgraph.kernels.scope import Scope


def plan_of(graph, **options):
    constants = {t.id for t in graph.inputs if t.role == "constant"}
    return make_plan(graph, constants, Options(**options), declared=True)


def described(plan):
    """All but the ids of temporaries."""
    return plan.choices, [
        (x.key, sorted(op.id for op in x.ops), [max(t.id, -1) for t in (*x.inputs, *x.outputs)])
        for x in (*plan.folded, *plan.steps)
    ]


def stack(rng, layers, quirks):
    """Equal layers. With `quirks`, some differ in a way that a kernel must not overlook."""
    b, rows, width = Builder(), ragged(rng, 20, 50), ragged(rng, 24, 48)
    x, shared, results = b.input("x", [rows, width]), b.constant("shared", [width]), []
    for n in range(layers):
        quirk = rng.randrange(9) if quirks else None
        weights = (b.input if quirk == 0 else b.constant)(f"w{n}", [width, width])
        hidden = x @ weights + (shared if quirk == 1 else b.constant(f"b{n}", [width]))
        active = b.op("LeakyReLU", hidden, alpha=0.5 if quirk == 2 else 0.25)
        if quirk == 3:
            results.append(hidden)
        x = b.op("RMSNorm", active + (hidden if quirk == 4 else x))
    return b.build(x, *results)


@seeded(8)
def test_a_repeated_choice_is_the_one_that_matching_gives(rng):
    graph = stack(rng, 8, quirks=True)
    repeated = described(plan_of(graph))
    with mock.patch.object(precedents.Precedents, "may_recur", lambda *_: False):
        assert repeated == described(plan_of(graph))


@seeded(1)
def test_repeated_steps_give_right_values(rng):
    assert_kernel(stack(rng, 5, quirks=True), "matmul")


@seeded(1)
def test_more_layers_take_no_more_matching(rng):
    counts, match = [], planner._Planner._matched
    for layers in (4, 12):
        with mock.patch.object(
            planner._Planner, "_matched", autospec=True, side_effect=match
        ) as spy:
            plan_of(stack(type(rng)(0), layers, quirks=False))
        counts.append(spy.call_count)
    assert counts[0] == counts[1]


def test_every_table_of_a_scope_is_watched():
    others = {"graph", "temporary_ids", "is_divided"}
    fields = {field.name for field in dataclasses.fields(Scope)}
    assert fields - others == {*precedents.BY_OP, *precedents.BY_TENSOR}


@needs_kernels
def test_only_small_weights_are_packed_by_unoptimised_code():
    b = Builder()
    b.input("x", [64, 64]) @ b.constant("small", [64, 1024]) @ b.constant("large", [1024, 2048])
    plan = plan_of(b.build())
    assert [step.code.text.startswith(UNOPTIMISED) for step in plan.folded] == [True, False]
    assert not any(step.code.text.startswith(UNOPTIMISED) for step in plan.steps)


@seeded(5)
def test_an_open_graph_has_the_same_code_for_other_numbers_of_rows(rng):
    width, hidden = ragged(rng, 24, 100), ragged(rng, 40, 300)

    def layer(rows):
        b = Builder()
        x = b.op("RMSNorm", b.input("x", [rows, width]))
        b.op("Tanh", x @ b.constant("w", [width, hidden]))
        return dataclasses.replace(b.build(), is_open=True)

    assert_kernel(layer(ragged(rng, 45, 300)), "matmul", winograd=False)
    plans = [plan_of(layer(rows), winograd=False) for rows in (1003, 1130)]
    one, other = ([step.code for step in plan.steps] for plan in plans)
    assert [code.text for code in one] == [code.text for code in other]
    assert len(one) == 2 and set(one).isdisjoint(other)
    assert plans[0].folded[0].key == plans[1].folded[0].key


@needs_kernels
def test_strassens_method_takes_its_rows_at_run_time():
    b = Builder()
    b.input("x", [401, 384]) @ b.constant("w", [384, 768])
    with planning_for("zen3", threads=2):
        assert_kernel(dataclasses.replace(b.build(), is_open=True), "matmul_strassen")
