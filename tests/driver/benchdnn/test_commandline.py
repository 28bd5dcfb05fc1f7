import os
import pickle
import random
from collections import Counter
from pathlib import Path

import pytest

from jaxgraph.cli.benchdnn import DEFAULTS
from jaxgraph.driver.benchdnn.batch import split_words
from jaxgraph.driver.benchdnn.commandline import CommandLine, UnknownOption
from jaxgraph.driver.benchdnn.knobs import KNOBS
from jaxgraph.frontend import cases_folder
from jaxgraph.graph import GraphError

ADD = "--case=op/f32/add.json"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, strict_order=True):
    return CommandLine(DEFAULTS).read(text.split(), strict_order=strict_order)


def repros(text, **options):
    return [" ".join(case.repro) for case in read(text, **options).cases]


def test_lists_make_a_cross_product_with_shapes_outermost():
    assert repros(f"--graph --mb=1,2 --in-shapes=,0:3 {ADD}") == [
        f"--graph --mb=1 {ADD}",
        f"--graph --mb=2 {ADD}",
        f"--graph --mb=1 --in-shapes=0:3 {ADD}",
        f"--graph --mb=2 --in-shapes=0:3 {ADD}",
    ]


def test_a_repro_line_has_benchdnns_order_and_no_defaults():
    line = "--graph --attr-fpmath=bf16 --in-shapes=1:2+0:2 --dt=f16 --expected-n-partitions=1 -v1"
    assert repros(f"{line} --mode=p --engine=cpu {ADD}") == [
        f"--mode=P --graph --dt=f16 --in-shapes=0:2+1:2 --attr-fpmath=bf16 {ADD}"
    ]


def test_a_convolutions_repro_line_is_canonical():
    assert repros("--deconv --mb=1 --cfg=u8s8u8s32 --dir=fwd_d ic2oc2_iw3kw1") == [
        "--deconv --dir=FWD_D --dt=u8:s8:u8 mb1ic2iw3oc2ow3kw1pw0"
    ]


def test_reset_restores_knobs_and_keeps_global_options():
    assert repros(f"--seed=3 --mb=2 {ADD} {ADD} --reset {ADD}") == [
        *[f"--seed=3 --graph --mb=2 {ADD}"] * 2,
        f"--seed=3 --graph {ADD}",
    ]


def test_trailing_options_hold_for_all_cases_except_under_benchdnn():
    assert (
        repros(f"{ADD} --reset {ADD} --mb 2", strict_order=False) == [f"--graph --mb=2 {ADD}"] * 2
    )
    line = read(f"{ADD} --mb=2")
    assert (line.cases[0].problem.overrides.mb, line.ignored) == (0, ["--mb=2"])


def test_compile_options_reach_the_compiler():
    (case,) = read(f"--kernels=xla --no-winograd --cut 4+2 --engine=gpu:1 {ADD}").cases
    options = case.settings.options
    assert (options.kernels, options.winograd, options.cuts) == ("xla", False, (4, 2))
    assert (options.engine, case.settings.expected_partitions) == ("gpu:1", 0)
    convs = read("--conv ic1iw3oc1kw1 --alg=WINO,auto ic1iw3oc1kw1").cases
    assert [case.settings.options.winograd for case in convs] == [False, "always", True]


def test_start_match_and_list_choose_among_cases():
    cases = read(f"--mode=L --start=1 --match=mb=[13] --mb=1,2,3 {ADD}").cases
    assert [(case.name[:6], case.verdict.status) for case in cases] == [
        ("--mb=1", "SKIPPED"),
        ("--mb=3", "LISTED"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a # b\n#c\n--x=1,\\\n    2 d#e", ["a", "--x=1,2", "d#e"]),
        ("--x=, \\\n  sum, \\ # why\n# aside\n  relu\nic1", ["--x=,sum,relu", "ic1"]),
        ("\\ a\\ \\\r\n \\ b c \\", ["ab", "c"]),
        ("--x=1 \\\n  --y=2", ["--x=1", "--y=2"]),
    ],
)
def test_batch_words(text, words):
    assert list(split_words(text)) == words


def filters(text, **options):
    cases = read(text, **options).cases
    return [(case.settings.only_impl, case.settings.skip_impl) for case in cases]


def test_reset_clears_the_filters():
    assert repros(f"--match=mb=2 --mb=1,2 {ADD} --reset {ADD}") == [
        f"--graph --mb=2 {ADD}",
        f"--graph {ADD}",
    ]
    assert filters(f"--impl=a,b {ADD} --reset {ADD} --skip-impl='c' {ADD} --reset {ADD}") == [
        (("a", "b"), ()),
        ((), ()),
        ((), ("c",)),
        ((), ()),
    ]


def test_the_later_of_impl_and_skip_impl_counts():
    assert filters(f"--impl=a --skip-impl=b {ADD} --impl=c {ADD}") == [((), ("b",)), (("c",), ())]
    assert filters(f"--skip-impl=b {ADD} --impl=c", strict_order=False) == [(("c",), ())]


def test_global_filters_override_local_ones_and_outlive_reset():
    line = f"--global-impl=a --global-skip-impl=x --impl=b {ADD} --reset --skip-impl=c {ADD}"
    assert filters(f"{line} --global-impl= {ADD}") == [((), ("x",)), ((), ("x",)), ((), ("c",))]
    assert repros(f"--global-match=mb=[12] --reset --match=mb=[23] --mb=1,2,3 {ADD}") == [
        f"--graph --mb=2 {ADD}"
    ]


def test_only_what_benchdnn_reads_there_precedes_the_driver():
    words = "--global-skip-impl=ref --cold-cache=all --engine=gpu --mode=P --conv --dt=f16"
    (case,) = read(f"{words} ic1iw3oc1kw1").cases
    assert " ".join(case.repro) == (
        "--mode=P --conv --engine=gpu --cold-cache=all --dt=f16 --skip-impl=ref ic1iw3oc1ow3kw1pw0"
    )
    assert case.name == "--dt=f16 ic1iw3oc1ow3kw1pw0"


def test_a_convolutions_lists_have_the_direction_outermost_and_the_batch_innermost():
    lists = "--mb=1,3 --attr-fpmath=bf16,f16 --stag=abx,axb --dir=FWD_D,FWD_I"
    labels = [case.labels for case in read(f"--conv {lists} ic1iw3oc1kw1").cases]
    points = [tuple(map(each.get, ("dir", "stag", "attr_fpmath", "mb"))) for each in labels]
    assert len(points) == 16 and points == sorted(points)


def test_an_absent_feature_is_listed_and_a_mistake_beside_it_is_not():
    good, bad = read("--mode=L --conv --mb=1 --dt=f64 ic1iw3oc1kw1 ic1oc1").cases
    assert (good.verdict.status, good.repro[-1]) == ("LISTED", "mb1ic1iw3oc1ow3kw1pw0")
    assert bad.verdict.bad_input


def test_a_case_runs_at_least_once():
    assert len(read(f"--repeats-per-prb=0 {ADD}").cases) == 1


@pytest.mark.parametrize(("driver", "count"), [("conv", 49_518), ("deconv", 34_368)])
def test_onednns_convolution_batches_are_read_whole(driver, count):
    path = Path(os.environ.get("JAXGRAPH_TEST_DATA", ""), "corpus", driver, f"test_{driver}_ci")
    if not path.exists():
        pytest.skip("needs benchdnn's inputs")
    cases = read(f"--{driver} --mode=L --batch={path}").cases
    assert Counter(case.verdict.status for case in cases) == {"LISTED": count}


def test_batches_nest_share_state_and_find_their_neighbours(tmp_path):
    folder = tmp_path / "données"
    folder.mkdir()
    (folder / "g.json").write_bytes((cases_folder() / "op/f32/add.json").read_bytes())
    (folder / "outer").write_bytes(b"\xef\xbb\xbf--mb=3\r\n--batch=inner\r\n--case=g.json\r\n")
    (folder / "inner").write_text("--dt=bf16 --case=g.json")
    line = read("--batch=données/outer")
    assert [case.name for case in line.cases] == ["--mb=3 --dt=bf16 données/g.json"] * 2

    (folder / "g.json").unlink()  # a case needs no file once it is made
    assert (
        pickle.loads(pickle.dumps(line.cases[0])).graph([]).inputs[0].type == "bf16[3, 64, 28, 28]"
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"--in-shapes=0:2xx3 {ADD}", "not a shape"),
        (f"--in-shapes=0:2+0:3 {ADD}", "given twice"),
        (f"--in-shapes=0:*abd {ADD}", "nor a layout"),
        (f"--op-attrs=0:axis {ADD}", "NAME:VALUE"),
        (f"--mode=X {ADD}", "not one of"),
        (f"--dir=BWD_D {ADD}", "does not apply"),
        (f"--dt=f16 --dt=0:f32 {ADD}", "both of its forms"),
        (f"--perf-template=%tmie% {ADD}", "unknown field"),
        (f"--inshapes=0:2 {ADD}", "did you mean --in-shapes?"),
        ("--case=absent.json", "no such file"),
        ("--batch=absent", "no such batch file"),
        ("--batch=lines", "includes itself"),
        ("--batch=empty", "the batch file is empty"),
        (f"--match=nothing --inshapes=0:2 {ADD}", "unknown option"),
        (f"--match=a\\(b {ADD}", "not a basic regular expression"),
    ],
)
def test_a_bad_batch_line_fails_alone(tmp_path, line, cause):
    (tmp_path / "lines").write_text(f"--reset {ADD}\n--reset {line}\n--reset {ADD}\n")
    (tmp_path / "empty").write_text("# nothing yet\n")
    first, bad, last = read("--graph --batch=lines").cases
    assert first.verdict is None and last.verdict is None
    assert bad.verdict.status == "UNTESTED_FAILED" and cause in bad.verdict.message


def test_mistakes_on_the_command_line_stop_it():
    with pytest.raises(UnknownOption):
        read(f"{ADD} --matmul")
    with pytest.raises(GraphError, match="not cpu, gpu"):
        read(f"--engine=tpu {ADD}")
    many = ",".join(["1"] * 1001)
    with pytest.raises(GraphError, match="more than 1,000,000 cases"):
        read(f"--mb={many} --expected-n-kernels={many} {ADD}")


def test_random_values_never_crash_the_parser():
    rng = random.Random(0)
    pieces = [*"0123x:+*,-.;='%", "f32", "bf16", "acdb", "relu", "common", "src", "oscale", "²"]
    outcomes = set()
    for _ in range(1500):
        knob = rng.choice(KNOBS)
        value = "".join(rng.choices(pieces, k=rng.randrange(5)))
        driver = rng.choice(knob.drivers)
        subject = ADD if driver == "graph" else "ic2iw3oc2kw1"
        try:
            cases = read(f"--{driver} --{knob.name}={value} {subject}").cases
        except GraphError:
            outcomes.add("refused")
        else:
            outcomes |= {"failed" if case.verdict else "taken" for case in cases}
    assert outcomes == {"refused", "failed", "taken"}
