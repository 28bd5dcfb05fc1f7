"""Holds a `jit` to `jax.jit`: types and integers exactly, and floats by their error in float64."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

TIMES_THEIRS = 4  # how many times as far from float64 as `jax.jit` a result may be
# And so much more, relative to the result's size. In f32 it is what Winograd's convolution needs.
FLOOR = {"float64": 1e-12, "float32": 4e-6, "float16": 2.0**-10, "bfloat16": 2.0**-7}
WITHOUT_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_enable_fast_min_max": False}
NEARBY = 4  # further sets of arguments, since one error can be small by luck


class Judgement(NamedTuple):
    fault: str  # empty if there is none
    share: float = 0.0  # of the allowed error


def judge(program, jit):
    """XLA's library can lose a NaN in a maximum, and saturates some differences of bytes.

    So a result that differs gets a second hearing, against `jax.jit` without that library.
    """
    ours, theirs = program.under(jit), program.under(jax.jit)
    if not (judgement := _compare(program, ours, theirs)).fault:
        return judgement
    second = _compare(program, ours, jax.jit(theirs, compiler_options=WITHOUT_LIBRARY))
    return judgement if second.fault else second


def _compare(program, ours, theirs):
    def run(function, arguments):
        with jax.enable_x64(program.x64):
            return jax.tree.flatten(function(*arguments))

    (got, got_tree), (want, want_tree) = (run(f, program.arguments) for f in (ours, theirs))
    if got_tree != want_tree:
        return Judgement(f"the result is {got_tree}, not {want_tree}")
    doubtful = []
    for n, (x, y) in enumerate(zip(got, want, strict=True)):
        if _type(x) != _type(y):
            return Judgement(f"result {n} is {_type(x)}, not {_type(y)}")
        if not _is_float(y) and (wrong := np.count_nonzero(np.asarray(x) != np.asarray(y))):
            return Judgement(f"result {n}, {_type(y)}, has {wrong} wrong elements")
        if _is_float(y) and not _is_close(_wide(x), _wide(y), FLOOR[y.dtype.name]):
            doubtful.append(n)
    if not doubtful:  # most programs need no third compile
        return Judgement("")

    runs = []
    for arguments in [program.arguments, *(_nearby(program, n) for n in range(NEARBY))]:
        with jax.enable_x64(True):
            exact = jax.tree.leaves(theirs(*_map_floats(_wide, arguments)))
        runs.append((run(ours, arguments)[0], run(theirs, arguments)[0], exact))
    judgements = []
    for n in doubtful:
        results = [[_wide(leaves[n]) for leaves in each] for each in runs]
        fault, share = _judge_specials(*results[0])
        if not fault:
            floor = FLOOR[want[n].dtype.name]
            fault, share = _judge_floats(results, floor, program.differentiated)
        judgements.append(Judgement(fault and f"result {n}, {_type(want[n])}, {fault}", share))
    return max(judgements, key=lambda each: each.share)


def _judge_specials(got, want, *others):
    wrong = ~np.any([_same_kind(got, each) for each in (want, *others)], 0)
    if not wrong.any():
        return Judgement("")
    at = tuple(map(int, np.argwhere(wrong)[0]))
    return Judgement(f"has {got[at]} for {want[at]} at {at}, and {wrong.sum() - 1} more", np.inf)


def _judge_floats(results, floor, has_kinks):
    """`results` holds ours, theirs and the exact one, for each set of arguments."""
    ours, allowed = [], []
    for each in results:
        got, want, exact = (x[np.isfinite(each).all(0)] for x in each)
        ours.append(_sizes(got - exact))
        allowed.append(TIMES_THEIRS * _sizes(want - exact) + floor * _sizes(exact))
    # A value within rounding of a kink has either gradient, but not with most sets of arguments.
    error, limit = (np.median if has_kinks else np.max)(ours, 0), np.max(allowed, 0)
    share = float(np.max(error / np.maximum(limit, np.finfo(float).tiny)))
    if share <= 1:
        return Judgement("", share)
    return Judgement(f"has a typical and a largest error of {error}, where {limit} may be", share)


def _is_close(got, want, floor):
    finite = np.isfinite(want)
    return _same_kind(got, want).all() and all(
        _sizes(got[finite] - want[finite]) <= floor * _sizes(want[finite])
    )


def _same_kind(x, y):
    return (np.isfinite(x) & np.isfinite(y)) | (np.isnan(x) & np.isnan(y)) | (x == y)


def _sizes(x):
    """The root mean square and the maximum."""
    return np.array([np.sqrt(np.mean(x * x)), np.abs(x).max()] if x.size else [0.0, 0.0])


def _nearby(program, seed):
    rng = np.random.default_rng(seed)

    def moved(x):
        return np.asarray(_wide(x) * rng.uniform(0.98, 1.02, x.shape)).astype(x.dtype)

    return _map_floats(moved, program.arguments)


def _map_floats(function, arguments):
    floats, others, *derivatives = arguments
    return jax.tree.map(function, floats), others, *jax.tree.map(function, derivatives)


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def _wide(x):
    return np.asarray(x).astype(np.float64)


def _type(x):
    return f"{'weak ' * getattr(x, 'weak_type', False)}{x.dtype}{list(x.shape)}"
