import json

import numpy as np
import pytest
from command import jaxgraph
from explained import NASTY

from jaxgraph.driver.timing.regression import Entry, Judgement, SavedResults, compare_results
from jaxgraph.report.text import printable

STEADY = [1.0, 1.01, 0.99, 1.02, 0.98, 1.0, 1.01]


def record(rounds=STEADY, factor=1.0, name="net", status="PASSED", error=1e-7, **fields):
    rounds = [ms * factor for ms in rounds]
    fused = {"median_ms": float(np.median(rounds)), "rounds_ms": rounds, "kernels": 2, **fields}
    return {"case": name, "status": status, "error": error, "fused": fused}


@pytest.fixture
def compare(capsys, tmp_path):
    def run(old, new, *words, environment=None):
        paths = tmp_path / "old é.json", tmp_path / "new.json"
        for path, cases, machine in zip(paths, (old, new), ({}, environment or {}), strict=True):
            machine = {"cpu": "A", "jaxlib": "0.10.2", **machine}
            document = {"schema": 1, "environment": machine, "cases": cases}
            text = cases if isinstance(cases, str) else json.dumps(document, indent=1)
            path.write_text(text, encoding="utf-8-sig", newline="\r\n")
        return jaxgraph(capsys, "compare", *paths, *words)

    return run


@pytest.mark.parametrize(
    ("factor", "words", "code", "verdict"),
    [
        (1.2, [], 1, "slower"),
        (1.2, ["--threshold", "25"], 0, "unchanged"),
        (1.07, [], 0, "unchanged"),
        (1.07, ["--threshold=5%"], 1, "slower"),
        (0.8, [], 0, "faster"),
    ],
)
def test_the_threshold_sets_the_exit_code(compare, factor, words, code, verdict):
    outcome = compare([record()], [record(factor=factor)], *words)
    assert outcome.code == code
    assert f"{factor - 1:+.1%} (" in outcome.out
    assert outcome.lines[-1].endswith(f"1 {verdict}")


def test_a_machine_that_was_busy_for_most_rounds_is_no_slowdown(compare):
    outcome = compare([record()], [record([1.3] * 20 + [1.0] * 2)])
    assert outcome.code == 0
    assert "the best rounds do not" in outcome.out


@pytest.mark.parametrize("factor", [1.15, 1 / 1.15])
def test_there_is_no_verdict_where_the_interval_includes_no_change(compare, factor):
    noisy = np.linspace(1, 2, 9).tolist()
    outcome = compare([record(noisy)], [record(noisy, factor)])
    assert outcome.code == 0 and outcome.lines[-1].endswith("1 within noise")
    assert "the interval includes no change" in outcome.out


def test_noise_does_not_hide_a_large_slowdown(compare):
    noisy = np.linspace(1, 2, 9).tolist()
    outcome = compare([record(noisy)], [record(noisy, 1.8)])
    assert outcome.code == 1 and outcome.lines[-1].endswith("1 slower")


def test_seeded_noise_is_never_flagged_and_a_fifth_more_always_is():
    rng = np.random.default_rng(0)

    def results(factor):
        spikes = np.where(rng.random(30) < 0.25, rng.uniform(1, 2, 30), 1)
        rounds = factor * rng.uniform(0.98, 1.02) * rng.uniform(0.99, 1.02, 30) * spikes
        return SavedResults({}, (Entry("net", "PASSED", np.median(rounds), tuple(rounds)),))

    for factor, expected in ((1.0, Judgement.UNCHANGED), (1.2, Judgement.SLOWER)):
        changes = [compare_results(results(1), results(factor), 0.1)[0] for _ in range(10)]
        assert {change.outcome for change in changes} == {expected}


def test_a_file_with_medians_alone_is_judged_by_them(compare):
    old, new = ([{"case": "net", "fused": {"median_ms": ms}}] for ms in (1, 1.2))
    outcome = compare(old, new)
    assert outcome.code == 1
    assert "medians alone" in outcome.out


def test_it_shows_kernels_memory_error_and_the_environment(compare):
    new = record(kernels=3, temp_bytes=4096, error=2e-6)
    outcome = compare([record(temp_bytes=0)], [new], environment={"cpu": "B", "jaxlib": "0.12.0"})
    assert outcome.lines[:2] == [
        "the machines differ: cpu A -> B",
        "the versions differ: jaxlib 0.10.2 -> 0.12.0",
    ]
    for change in ("2 -> 3", "0 B -> 4.00 KiB", "1.0e-07 -> 2.0e-06"):
        assert change in outcome.lines[3]


def test_a_case_that_stops_passing_fails_and_a_new_one_does_not(compare):
    failed = {"case": "net", "status": "FAILED"}
    assert compare([record()], [failed]).code == 1
    assert compare([failed], [record()]).code == 0
    outcome = compare([record()], [record(), record(name="b")])
    assert outcome.code == 0
    assert outcome.lines[-1].endswith("1 unchanged, 1 only in new")


@pytest.mark.parametrize(
    ("name", "rest", "verdict"),
    [
        ("other", [], "only in old"),
        ("net", [], "only in old"),
        ("other", [{"case": "other", "status": "PASSED"}], "no longer timed"),
    ],
)
def test_a_case_or_time_that_is_gone_fails_unless_allowed(compare, name, rest, verdict):
    old = [record(), record(name=name)]
    outcome = compare(old, [record(), *rest])
    assert outcome.code == 1 and f"1 {verdict}" in outcome.out
    assert "--allow-missing" in outcome.lines[-1]
    assert compare(old, [record(), *rest], "--allow-missing").code == 0
    assert compare(old, [record(factor=1.2), *rest], "--allow-missing").code == 1


def test_names_stay_text(compare):
    old, new = record(name=NASTY, impl="a"), record(name=NASTY, impl=NASTY)
    outcome = compare([old], [new], environment={"cpu": NASTY})
    assert outcome.out.count(printable(NASTY)) == 4
    assert "\x1b" not in outcome.out


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("", "not valid JSON"),
        ('{"graph": []}', "not a result file"),
        ('{"schema": 2, "cases": []}', "its schema is 2"),
        ([3], "case 0 has no name"),
        ([record(factor=0)], "no positive number"),
        ([record(median_ms="fast")], "no positive number"),
        ([record(rounds_ms=3)], "bad rounds_ms"),
        ([record(status="passed")], "unknown status"),
        ([record(kernels=[])], "bad kernels"),
        ([record(name="other")], "no case in common"),
        ([], "no case in common"),
    ],
)
def test_bad_files_are_refused(compare, new, message):
    outcome = compare([record()], new)
    assert (outcome.code, outcome.out) == (2, "")
    assert "new.json" in outcome.err
    assert message in outcome.err


def test_it_reads_what_bench_writes(capsys, tmp_path):
    path = tmp_path / "results.json"
    jaxgraph(capsys, "bench", "op/f32/add", "--max-ms-per-prb=10", "--jobs=0", "--json", path)
    outcome = jaxgraph(capsys, "compare", path, path, "--variant=xla")
    assert (outcome.code, "+0.0% (" in outcome.out) == (0, True)
