"""Binary tensor files, numbers in text, and tables of runs."""

import contextlib
import io
import zipfile

import numpy as np
import pytest

from jaxgraph.driver.run.numbers import parse_numbers, read_numbers
from jaxgraph.driver.run.table import read_rows
from jaxgraph.driver.run.tensor_files import encode, fit, format_of, read_array, read_arrays
from jaxgraph.graph import DType, GraphError, Tensor
from jaxgraph.graph.dtypes import FILE_TYPES


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".txt", ".csv"])
@pytest.mark.parametrize("dtype", FILE_TYPES)
def test_every_type_comes_back_from_every_format(tmp_path, dtype, suffix):
    path, rng = tmp_path / f"x{suffix}", np.random.default_rng(0)
    for shape in [(3, 2, 2), ()]:
        values = rng.integers(2**62 if dtype is DType.s64 else 7, size=shape)
        array = np.asarray(values / 3 if dtype.is_float else values).astype(dtype.numpy).T
        path.write_bytes(encode({"file": array}, suffix))
        if suffix in (".txt", ".csv"):
            read = read_numbers(path, [array.shape])
        else:
            read = read_array(path) if suffix == ".npy" else read_arrays(path)["file"]
        read = fit(read, Tensor(0, dtype, array.shape), rounding=suffix in (".txt", ".csv"))
        assert (read.dtype, read.shape, read.tobytes()) == (
            dtype.numpy,
            array.shape,
            array.tobytes(),
        )


def test_what_numpy_saves_of_bf16_is_understood(tmp_path):
    array = np.float32([0.5, 3]).astype(DType.bf16.numpy)
    np.save(tmp_path / "x.npy", array)
    assert fit(read_array(tmp_path / "x.npy"), Tensor(0, DType.bf16, (2,))).tolist() == [0.5, 3]


@pytest.mark.parametrize(
    ("values", "dtype", "rounding", "message"),
    [
        ([0.1], "f32", False, "--convert"),
        ([1e39], "f32", True, "is past"),
        ([1.5], "s32", True, "cannot hold"),
        ([256], "u8", True, "cannot hold"),
        ([-1], "u8", True, "cannot hold"),
        ([2], "boolean", True, "cannot hold"),
        ([1j], "f32", True, "complex128"),
        (["1"], "f32", True, "cannot hold"),
    ],
)
def test_no_value_is_changed_silently(values, dtype, rounding, message):
    with pytest.raises(GraphError, match=message):
        fit(np.array(values), Tensor(0, DType(dtype), (1,)), rounding)


def test_pickles_and_oversized_files_are_refused_unread(tmp_path):
    objects = np.array([{}], object)
    np.save(tmp_path / "x.npy", objects)
    np.savez(tmp_path / "x.npz", x=objects)
    with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    for read, name in ((read_array, "x.npy"), (read_arrays, "x.npz"), (read_arrays, "x.pt")):
        with pytest.raises(GraphError, match="pickle"):
            read(tmp_path / name)
    np.savez_compressed(tmp_path / "x.npz", x=np.zeros(1 << 20))
    with pytest.raises(GraphError, match="the limit is 100,000"):
        read_arrays(tmp_path / "x.npz", max_bytes=100_000)
    header = io.BytesIO()
    promise = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, promise)
    (tmp_path / "x.npy").write_bytes(header.getvalue())
    with pytest.raises(GraphError, match="cut short"):
        read_array(tmp_path / "x.npy")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_a_damaged_file_raises_only_our_error(tmp_path, suffix):
    whole, path = encode({"x": np.ones((2, 3), np.float32)}, suffix), tmp_path / f"x{suffix}"
    rng, refused = np.random.default_rng(0), 0
    for _ in range(200):
        content = bytearray(whole)
        content[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(content[: rng.integers(1, 2 * len(whole))])
        try:
            (read_array if suffix == ".npy" else read_arrays)(path)
        except GraphError as error:
            refused += error.source == str(path)
    assert refused > 100


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2 0.25\n1000 0 6",
        "1.5,-2,.25,1e3,0,+6,",
        "1.5:-2:0.25:1E+03:0:6",
        "# a comment\r\n1.5\t-2\t0.25\r\n\r\n1000\t0\t6.\r\n",
        "[[1.5, \N{MINUS SIGN}2, 0.25],\n [1000, 0, 6]]",
        "Run 3 of 2024\na,b,c\n1.5,-2,0.25,,\n1000,0,6,,\n,,,,",
        "2024-01-31\n1st,2nd,3rd\n1.5,-2,0.25\n1000,0,6",
        "sep=;\n1,5;-2;0,25\n1000;0;6",
        '"1,5","-2","0,25"\n"1000","0","6"',
        "sep=;\n1,5\n-2\n0,25\n1000\n0\n6,0",
        "1,5 -2 0,25\n1000  0 6 ",
        ",1.5,-2,0.25\n,,,\n,1000,0,6 # beside an empty column",
        "1.5,-2,0.25,\n1000,0,6",
        "1.5\n-2 0.25 1000\n0 6",
        "[[ 1.5 -2.\n   0.25]\n [ 1000. 0.\n 6. ]]",
        "[1.5, -2, 0.25; 1000, 0, 6]",
        "{\n\t1.5,\t-2,\n\t0.25,\t1000,\t0,\n\t6\n};",
        "['1.5', '-2', '0.25', '1000', 'False', '6']",
    ],
)
def test_numbers_as_people_write_them(text):
    assert parse_numbers(text, [(2, 3)]).tolist() == [[1.5, -2, 0.25], [1000, 0, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3\n4 5", r"5 numbers, in place of 6 for the shape \[2, 3\]"),
        ("1 2 3\n4 x 6", "line 2, cell 2: 'x' is not a number"),
        ("1 (2) 3\n4 5 6", r"'\(2\)' is not a number"),
        ("N/A 2 3\n4 5 6", "line 1, cell 1: 'N/A'"),
        ("1 2 3\n4 5 1_0", "not a number"),
        ("1;2;3\n4;5;1,234", "line 2, cell 3: .*decimals or thousands"),
        ("1.234;2;3\n4;5;1,5", "decimals or thousands"),
        ('1,"1,234",3\n4,,6', "line 2, cell 2 is empty"),
        ('1,"1,234",3\n4,5,', "line 2, cell 3 is empty"),
        ('1,"1,234",3\n4,5', "line 1, cell 2: '1,234' has a comma"),
        ("1,1,234,3\n4,5", "line 2 ends at cell 2, and other rows at cell 4"),
        ("1,2,3\n4,1,234,", "line 2 ends at cell 4"),
        ("1,234,,3,4,5,6", "line 1, cell 3 is empty"),
        ("1\t1 234\t3\n4\t\t6", "line 1, cell 2: '1 234' is not a number"),
        ("1,12:30,3\n4,5", "'12:30' is not a number"),
        ("1,2,3\n4,5,6,#N/A", "'#N/A' is not a number"),
        ("1,234\n2\n\n4\n5\n6", "line 1 ends at cell 2"),
        ("1.234;2;3\n4;5;6", "line 1, cell 1: .*decimals or thousands"),
        ("1,5;2,5;3,5", "3 numbers"),
        ("0,7\n1,7\n2,7\n3,7\n4,7\n5,7", "12 numbers"),
        ("[[1, 2, 3, 4], [5, 6]]", "ends at cell 2"),
        ("[[1, 2], [3, 4], [5, 6]]", "3 rows of 2"),
        ("1 2\n3 4\n5 6", "3 rows of 2"),
        ("1 2 3 4 5 1e999", "too large"),
        ("", "0 numbers"),
    ],
)
def test_doubtful_text_is_refused(text, message):
    with pytest.raises(GraphError, match=message):
        parse_numbers(text, [(2, 3)])


def test_a_title_is_not_taken_for_an_archive(tmp_path):
    (tmp_path / "x.csv").write_text("PK values\n1,2")
    assert format_of(tmp_path / "x.csv") == ".txt"


def test_random_text_raises_only_our_error(tmp_path):
    rng, parsed = np.random.default_rng(0), 0
    pieces = [*"0123456789" * 2, *' ,,;:.-+e\n\r\t"#[\0\N{ARABIC-INDIC DIGIT ONE}', "nan", "case,"]
    for _ in range(2000):
        text = "".join(rng.choice(pieces, rng.integers(14)))
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        with contextlib.suppress(GraphError):
            read_rows(tmp_path / "t.csv", [])
        with contextlib.suppress(GraphError):
            parsed += parse_numbers(text, [(2,)]).shape == (2,)
    assert parsed > 100


@pytest.mark.parametrize(
    "text",
    [
        'g.json,--input=a b.npy,"--mean=1,2",--random\n',
        'g.json, --input a b.npy, "--mean 1,2", --random,,\r\n,,,,,\r\n',
        "\ufeffsep=;\r\n# a comment\r\ng.json;--input=a b.npy;--mean=1,2;--random",
        "My runs\t\t\nCase\tInput\tMean\tRandom\tFP16 turbo\ng.json\ta b.npy\t1,2\tTRUE\tFALSE",
    ],
)
def test_a_table_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8", newline="")
    ((_, words),) = read_rows(tmp_path / "t.csv", ["--random", "--fp16-turbo"])
    parts = [part for word in words for part in word.removeprefix("--case=").split("=")]
    assert parts == ["g.json", "--input", "a b.npy", "--mean", "1,2", "--random"]
