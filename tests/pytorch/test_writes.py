"""Watches of memory, which need no PyTorch."""

import mmap

import numpy as np
import pytest

from jaxgraph.compiler.pytorch import writes

SIZE = 4 * writes.TRACKED_BYTES + 1234


@pytest.fixture(params=["pages", "copies"], autouse=True)
def method(request, monkeypatch):
    if request.param == "copies":
        monkeypatch.setattr(writes, "_tracker", lambda process: None)


def watched(array):
    (watch,) = writes.watch([(array.ctypes.data, array.nbytes)])
    return lambda: watch.has_changed(array.ctypes.data)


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


def test_data_that_has_moved_has_changed():
    array = np.zeros(8)
    (watch,) = writes.watch([(array.ctypes.data, array.nbytes)])
    assert watch.has_changed(array.ctypes.data + 8)
