import math
import random

import numpy as np
import pytest
from kernel_harness import (
    assert_kernel,
    compiled,
    in_type,
    needs_kernels,
    planning_for,
    ragged,
    run_tasks,
    seeded,
    target,
)

from jaxgraph import reference
from jaxgraph.driver.fill import sample_inputs
from jaxgraph.frontend import Builder
from jaxgraph.graph.subgraphs import upstream

LOWEST = float(np.finfo(np.float32).min)


def product(rng, a, b, transpose_a=False, transpose_b=False, **attrs):
    """Half of the time with its operands exchanged, as einsum may leave them."""
    op = a.builder.op
    if rng is None or rng.random() < 0.5:
        return op("MatMul", a, b, transpose_a=transpose_a, transpose_b=transpose_b, **attrs)
    flags = {"transpose_a": not transpose_b, "transpose_b": not transpose_a}
    return op("MatMul", b, a, **flags, **attrs).transpose(0, 2, 1)


def training(sizes, features=(), dtype="f32", rng=None, wanted=("dq", "dk", "dv")):
    """Attention and its gradient. `sizes` are the heads, queries, keys, depth and columns."""
    b, (heads, rows, keys, depth, columns) = Builder(dtype), sizes
    shapes = {"q": (rows, depth), "k": (keys, depth), "v": (keys, columns), "do": (rows, columns)}
    orders = [None, None, (1, 0, 2), (0, 2, 1)]
    q, k, v, do = (
        b.input(name, [heads, *shape], order=rng and rng.choice(orders))
        for name, shape in shapes.items()
    )
    scale, undo = b.input("scale", [1], "f32"), []
    scores = product(rng, q, k, transpose_b=True, dtype="f32") * scale
    if "cap" in features:
        scores = capped = b.op("Tanh", scores)
        undo.append(lambda ds: ds - ds * capped * capped)
    if "bias" in features:
        scores += b.input("bias", [1, rows, keys], "f32")
    if "causal" in features or "keep" in features:
        if "causal" in features:
            keep = b.op("GenIndex", scores, axis=1) >= b.op("GenIndex", scores, axis=2)
        else:
            keep = b.input("keep", [rows, keys], "boolean")
        scores = b.op("Select", keep, scores, b.input("masked", [1], "f32"))
        undo.append(lambda ds: b.op("Select", keep, ds, b.input("zero", [1], "f32")))
    weights = probabilities = b.op("SoftMax", scores, axis=-1)
    if "dropout" in features:
        kept = b.input("kept", [heads, rows, keys], "f32")
        weights *= kept
    weights = weights if dtype == "f32" else weights.astype(dtype)
    o = product(rng, weights, v).named("o")
    if "loss" in features:  # then the result cannot come from the gradient's kernel
        do += o
    dp = product(rng, do, v, transpose_b=True, dtype="f32")
    dp = dp * kept if "dropout" in features else dp
    ds = dbias = b.op("SoftMaxBackward", dp, probabilities, axis=-1)
    for step in reversed(undo):
        ds = step(ds)
    ds = ds * scale if dtype == "f32" else (ds * scale).astype(dtype)
    results = {
        "dv": lambda: product(rng, weights, do, transpose_a=True),
        "dq": lambda: product(rng, ds, k),
        "dk": lambda: product(rng, ds, q, transpose_a=True),
        "dbias": lambda: b.op("ReduceSum", dbias, axes=[0]),
    }
    return b.build(o, *(results[name]().named(name) for name in wanted))


def implementations(graph):
    plan = compiled(graph, sample_inputs(graph)).executable().plan
    return [step.impl.split("_", 2)[-1].removesuffix("_bf16") for step in plan.steps]


@seeded(6)
def test_any_shape_and_spelling(rng):
    features = rng.sample(["cap", "bias", "causal", "keep", "dropout"], rng.randrange(3))
    features += rng.choice([[], ["loss"]])
    rows = ragged(rng, 10, 260)
    keys = ragged(rng, 20, 4 * rows + 20 if "causal" in features else 600)  # or most sums are 0
    depth = max(ragged(rng, 3, 70), math.ceil(2048 / rows / keys))
    sizes = rng.randint(1, 3), rows, keys, depth, ragged(rng, 3, 70)
    wanted = ["dv", "dq", "dk"]
    if rng.random() < 0.3:
        wanted = rng.choice([["dq"], ["dk"], ["dk", "dv"], ["dbias", *wanted]])
    rng.shuffle(wanted)
    dtype = rng.choice(["f32", "bf16" if target().bf16 else "f32", "bf16"])
    graph = training(sizes, features, dtype, rng, wanted)
    assert_kernel(graph, in_type("attention_backward", dtype))


def spoil(rng, inputs, rows, keys):
    """One of the things that a skipped block could hide."""
    match rng.choice(["nothing", "number", "number", "empty rows", "low rows", "large"]):
        case "number":
            array = inputs[rng.choice(["q", "k", "v", "do", "bias", "kept", "zero", "masked"])]
            array.flat[rng.randrange(array.size)] = rng.choice([np.nan, np.inf, -np.inf])
        case "empty rows":
            empty = rng.sample(range(rows), 3)
            inputs["keep"][empty], inputs["bias"][0, empty] = False, inputs["masked"]
        case "low rows":
            inputs["bias"][0, rng.randrange(rows)] -= 2.0**14
        case "large":  # enough to outweigh a mask that is added
            inputs["k"][:, rng.randrange(keys)] *= 2.0**50


@needs_kernels
@pytest.mark.parametrize("mask", ["keep", "bias"])
@pytest.mark.parametrize("other", ["", "dropout"])
def test_skipping_changes_nothing(mask, other):
    rows, keys = 110, 150
    graph = training((2, rows, keys, 8, 8), [mask, other], wanted=("dq", "dk", "dv", "dbias"))
    forward = upstream(graph, graph.outputs[:1])
    with planning_for("zen3", threads=1):
        assert implementations(forward) == ["attention"]
        assert implementations(graph)[0] == "attention_backward"
        programs = [compiled(each, {}) for each in (graph, forward)]
        for program in programs:
            program.executable()
    row, key = np.indices((rows, keys))
    for seed in range(40):
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        # Sixteenths multiply and add exactly, even beside a bias of thousands.
        inputs = {t.name: numbers.integers(-16, 16, t.shape) / 16 for t in graph.inputs}
        keep = rng.choice([row >= key, abs(row - key) < 20, key < 70, row // 40 == key // 40])
        masked = rng.choice([-np.inf, LOWEST, -1e30, -(2.0**14), -2.0])
        inputs |= {
            "keep": keep,
            "bias": np.where(keep, 0, masked)[None],
            "masked": np.array([masked]),
        }
        inputs |= {
            "scale": np.array([0.5]),
            "zero": np.zeros(1),
            "kept": inputs.get("kept", np.ones(1)),
        }
        spoil(rng, inputs, rows, keys)
        given = {t.id: inputs[t.name].astype(t.dtype.numpy) for t in graph.inputs}
        with np.errstate(all="ignore"):
            expected = reference.run(graph, given)
        for each, program in zip((graph, forward), programs, strict=True):
            results = program({t.id: given[t.id] for t in each.inputs})
            for tensor in each.outputs:
                assert_alike(np.asarray(results[tensor.id]), expected[tensor.id], seed)


def assert_alike(got, wanted, seed):
    is_finite = np.isfinite(wanted)
    np.testing.assert_array_equal(np.isfinite(got), is_finite, f"seed {seed}")
    limit = 1e-5 * np.abs(wanted[is_finite]).max(initial=1)
    np.testing.assert_allclose(
        got[is_finite], wanted[is_finite], atol=limit, err_msg=f"seed {seed}"
    )


@needs_kernels
@pytest.mark.parametrize("mask", ["keep", "bias"])
def test_a_finite_mask_saves_work(mask):
    """A skipped score is never computed, so nothing overwrites what its place in scratch held."""
    graph = training((1, 48, 512, 16, 16), [mask, "loss"])
    keep = np.broadcast_to(np.arange(512) < 32, (48, 512))

    def untouched(masked):
        numbers = {"keep": keep, "bias": np.where(keep, 0, masked), "masked": masked, "zero": 0}
        with planning_for("zen3", threads=1):
            steps = compiled(graph, {}).executable().plan.steps
        for step in (step for step in steps if step.code):
            operands = [
                np.broadcast_to(numbers.get(t.name, 0.5), t.shape).astype(t.dtype.numpy, "C")
                for t in (*step.outputs, *step.inputs)
            ]
            tasks, scratch_bytes, *_ = step.code.entry
            scratch = np.full(scratch_bytes, 0xFF, np.uint8)
            run_tasks(step.code, operands, scratch, range(tasks))
            yield np.count_nonzero(scratch.view(np.int32) == -1)

    for skipping, plain in zip(untouched(-1e9), untouched(-2.0), strict=True):
        assert skipping > plain + 512


@needs_kernels
def test_the_gradient_of_the_values_alone():
    b = Builder()
    q, k, v, do = (b.input(name, [2, 50, 16]) for name in ("q", "k", "v", "do"))
    probabilities = b.op("SoftMax", b.op("MatMul", q, k, transpose_b=True), axis=-1)
    graph = b.build(probabilities @ v, b.op("MatMul", probabilities, do, transpose_a=True))
    assert_kernel(graph, "attention_backward")
    assert implementations(graph) == ["attention", "attention_backward"]


@needs_kernels
def test_memory_is_linear_in_the_sequence():
    def bytes_needed(tokens):
        graph = training((2, tokens, tokens, 64, 64), ["causal", "loss"])
        executable = compiled(graph, sample_inputs(graph)).executable()
        scratch = max(step.code.entry[1] for step in executable.plan.steps)
        return scratch + executable.partitions[0].compiled.memory_analysis().temp_size_in_bytes

    with planning_for("zen3"):
        assert bytes_needed(16384) < 4.1 * bytes_needed(4096) < 48 << 20
