"""Find an ONNX file, and tell at a glance whether it is whole. Imports neither JAX nor onnx."""

import os
import stat
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from jaxgraph.graph.errors import GraphError, blame
from jaxgraph.graph.limits import MAX_ONNX_BYTES

SUFFIX = ".onnx"
HUB_PREFIX = "hf:"

_VARINT, _BYTES, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}  # the wire types of Protocol Buffers
_FIELDS_SEEN = 1000  # a model has a handful, and one for each function
_LOOKALIKES = {
    b"version https://git-lfs": ("a Git LFS pointer", "fetch the model with git lfs pull"),
    b"<": ("a web page", "download the raw file"),
    b"{": ("JSON", "only ONNX's binary form is read"),
    b"PK\3\4": ("a zip archive", "unpack it; export a PyTorch checkpoint with torch.onnx.export"),
    b"\x1f\x8b": ("compressed with gzip", "unpack it"),
}


def is_model(source: Any) -> bool:
    """Whether this names an ONNX model, or is one."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        return name.lower().endswith(SUFFIX) or name.startswith(HUB_PREFIX)
    return "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto)


def require_extra(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        hint = "install the extra: pip install 'jaxgraph[onnx]'"
        raise GraphError(f"this needs {' and '.join(missing)}", hint=hint)


def locate(name: str) -> Path:
    """The file of this name. One on huggingface.co is downloaded, unless its cache has it."""
    if not name.startswith(HUB_PREFIX) or os.path.exists(name):  # noqa: PTH110
        return Path(name)
    with blame(source=name):
        require_extra("huggingface_hub")
        return _download(name.removeprefix(HUB_PREFIX))


def require_whole(path: Path) -> None:
    """Refuse a file that is too large, cut short or of another kind, from a few of its bytes."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise GraphError("not a regular file")
        with path.open("rb") as file:
            require_framed(file, status.st_size)
    except (OSError, ValueError) as error:
        raise GraphError(f"cannot read it: {getattr(error, 'strerror', error)}") from None


def require_framed(file: BinaryIO, size: int) -> None:
    if size > MAX_ONNX_BYTES:
        raise GraphError(
            f"it has {size:,} bytes, and an ONNX file holds at most 2 GiB",
            hint="larger models keep their weights beside the file: save it with external data",
        )
    if not size:
        raise GraphError("the file is empty")
    head = file.read(64).lstrip()
    for start, (kind, hint) in _LOOKALIKES.items():
        if head.startswith(start):
            raise GraphError(f"not an ONNX model, but {kind}", hint=hint)
    file.seek(0)
    for _ in range(_FIELDS_SEEN):
        if file.tell() == size:
            return
        number, wire_type = divmod(_varint(file), 8)
        if not number or wire_type not in (_VARINT, _BYTES, *_FIXED_WIDTHS):
            raise damaged()
        length = _FIXED_WIDTHS.get(wire_type) or _varint(file)
        end = file.tell() + (0 if wire_type == _VARINT else length)
        if end > MAX_ONNX_BYTES:
            raise damaged()
        if end > size:
            raise _cut_short(f": it has {size:,} bytes, and should have at least {end:,}")
        file.seek(end)


def damaged(detail: str = "") -> GraphError:
    cause = "it is damaged, or no ONNX model" + (f": {detail}" if detail else "")
    return GraphError(cause, hint="download or export it again")


def _cut_short(detail: str = "") -> GraphError:
    return GraphError(f"it is cut short{detail}", hint="download or copy it again")


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise _cut_short()
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise damaged()


def _download(name: str) -> Path:
    """`OWNER/NAME`, or `OWNER/NAME/FILE.onnx`. Its external data comes too, but never any code."""
    import huggingface_hub as hub

    repository, wanted = "/".join(name.split("/")[:2]), "/".join(name.split("/")[2:])
    try:
        files = _listing(hub, repository)
        chosen = _chosen([file for file in files if file.endswith(SUFFIX)], wanted, repository)
        for file in files:
            if file.startswith(chosen) and "data" in file.removeprefix(chosen):
                hub.hf_hub_download(repository, file)
        return Path(hub.hf_hub_download(repository, chosen))
    except GraphError:
        raise
    except Exception as error:  # the hub's client and its HTTP library each have several kinds
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        hint = "write hf:OWNER/NAME, as in the address of its page on huggingface.co"
        raise GraphError(f"cannot download it: {reason}", hint=hint) from error


def _listing(hub: Any, repository: str) -> list[str]:
    """If the hub cannot be asked, the files that were downloaded before."""
    try:
        return list(hub.list_repo_files(repository))
    except Exception as unreachable:
        try:
            folder = Path(hub.snapshot_download(repository, local_files_only=True))
        except Exception:
            raise unreachable from None
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _chosen(models: list[str], wanted: str, repository: str) -> str:
    usual = [wanted] if wanted else ["onnx/model.onnx", "model.onnx", *models * (len(models) == 1)]
    if chosen := next((file for file in usual if file in models), None):
        return chosen
    if not models:
        hint = "look for a copy under onnx-community, or export it with torch.onnx.export"
        raise GraphError("that repository holds no ONNX file", hint=hint)
    raise GraphError(
        f"it has no {wanted}" if wanted else "it holds several ONNX files",
        hint=f"write {HUB_PREFIX}{repository}/FILE, with one of: {', '.join(models[:12])}",
    )
