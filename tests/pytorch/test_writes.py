"""Watches of memory, which need no PyTorch."""

import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxgraph.compiler.pytorch import writes

SIZE = 4 * writes.TRACKED_BYTES + 1234


@pytest.fixture(params=["pages", "copies"], autouse=True)
def method(request, monkeypatch):
    if request.param == "copies":
        monkeypatch.setattr(writes, "_tracker", lambda process: None)
    return request.param


def watched(array):
    watch = writes.Watch([(array.ctypes.data, array.nbytes)])
    return lambda: watch.changed([array.ctypes.data]) == [0]


@pytest.mark.parametrize("size", [1, 5000, SIZE])
def test_a_write_to_any_byte_is_seen_and_one_beside_it_is_not(size):
    block = np.zeros(size + 200, np.uint8)
    array = block[100:-100]
    for place in [0, size - 1, *np.random.default_rng(0).integers(size, size=20)]:
        has_changed = watched(array)
        block[[99, -100]] += 1
        assert array.sum() >= 0 and not has_changed()
        array[place] += 1
        assert has_changed() and has_changed()


def test_a_new_watch_or_the_end_of_one_hides_nothing_from_another():
    array = np.zeros(SIZE, np.uint8)
    whole = watched(array)
    array[SIZE // 4] = 1
    half, third = watched(array[: SIZE // 2]), watched(array[: SIZE // 3])
    assert whole() and not half()
    del whole, third
    assert not half()
    array[SIZE // 4] = 2
    assert half()


def test_writes_by_the_kernel_and_through_another_mapping_are_seen(tmp_path):
    (path := tmp_path / "bytes").write_bytes(b"\1" * SIZE)
    with path.open("r+b", buffering=0) as file:
        array = np.zeros(SIZE, np.uint8)
        has_changed = watched(array)
        file.readinto(array[SIZE // 2 :][:10])
        assert has_changed()

        ours, theirs = (np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8) for _ in range(2))
        has_changed = watched(ours)
        assert not has_changed()
        theirs[SIZE // 2] = 2
        assert has_changed()


def test_the_spans_that_were_written_or_have_moved_are_named_until_they_are_renewed():
    arrays = [np.zeros(size, np.uint8) for size in (8, SIZE, SIZE, 8)]
    spans = [(x.ctypes.data, x.nbytes) for x in arrays]
    watch, addresses = writes.Watch(spans), [address for address, _ in spans]
    arrays[2][SIZE // 2] = arrays[3][0] = 1
    assert watch.changed(addresses) == [2, 3]
    watch.renew({2: spans[2]})
    assert watch.changed([addresses[0] + 1, *addresses[1:]]) == [0, 3]


FORK = """
array = np.zeros(1 << 20, np.uint8)
watch, address = Watch([(array.ctypes.data, array.nbytes)]), [array.ctypes.data]
if not (child := os.fork()):
    array[:] = 1
    del watch
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0 and not array.any() and not watch.changed(address)
array[1 << 19] = 1
assert watch.changed(address)
"""
# As systemd's SystemCallFilter does: load the call's number, kill if it is ours, and else allow.
KILLING_FILTER = """
ours, libc = _USERFAULTFD[platform.machine()], ctypes.CDLL(None)
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, ours), (6, 0, 0, 0x80000000), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
program = struct.pack("HP", len(rules), ctypes.addressof(code))
assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, program, 0, 0) == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems only compare")
def test_the_host_survives_a_fork_and_a_sandbox_that_kills(method, tmp_path):
    source = Path(writes.__file__).read_text() + "import numpy as np"
    script = source + (KILLING_FILTER if method == "copies" else "") + FORK
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
