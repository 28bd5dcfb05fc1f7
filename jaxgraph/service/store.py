"""Uploads on disk, so that they outlive the server.

Each is one file, NAME.upload: a line of JSON, then the body of its load request as it arrived.
A file is replaced in one step, so servers may share a store, and a crash leaves the old or the new.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from jaxgraph.graph import GraphError
from jaxgraph.graph.files import replacing_privately
from jaxgraph.service.config import Config
from jaxgraph.service.folder import is_name, require_name
from jaxgraph.service.messages import Body, Stored
from jaxgraph.service.refusal import Refusal

log = logging.getLogger(__name__)

_SUFFIX, _DRAFT_SUFFIX = ".upload", ".upload-draft"
_SCHEMA = 1
_HINT = "name a folder that only you can write to, outside the served one, with --uploads"


class Store:
    """Its folder is made by the first upload, so a server that gets none writes nothing."""

    def __init__(self, config: Config) -> None:
        self._served = config.folder and config.folder.resolve()
        self.path = (config.uploads or _default_path(self._served, config.port)).resolve()
        if not os.path.isdir(self.path):  # noqa: PTH112
            return
        try:
            self._require_private()
            drafts = [path for path in self.path.iterdir() if path.suffix == _DRAFT_SUFFIX]
        except OSError as error:
            cause = f"cannot keep uploads in it: {error.strerror or error}"
            raise GraphError(cause, hint=_HINT, source=str(self.path)) from None
        for draft in drafts:  # left by a crash
            with suppress(OSError):
                draft.unlink()

    def names(self) -> list[str]:
        paths = self.path.glob(f"*{_SUFFIX}") if os.path.isdir(self.path) else ()  # noqa: PTH112
        return [path.stem for path in paths if is_name(path.stem)]

    def find(self, name: str) -> Stored | None:
        """The upload as it is now."""
        path = self._file(name)
        try:
            return Stored.of(path, path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            if os.path.isdir(self.path):  # noqa: PTH112
                raise
            return None  # a home folder that is not ours holds no upload of ours

    def save(self, name: str, request: Body) -> Stored:
        """Returns once the upload is on the disk itself."""
        path, header = self._file(name), {"schema": _SCHEMA, "encoding": request.encoding}
        with self._changing(f"cannot store the upload of {name}"):
            self._create()
            with replacing_privately(path, _DRAFT_SUFFIX) as file:
                file.write(json.dumps(header).encode() + b"\n")
                file.write(request.data)
                file.flush()
                os.fsync(file.fileno())
                stored = Stored.of(path, os.fstat(file.fileno()))
            _sync(self.path)
        return stored

    def delete(self, name: str) -> None:
        if stored := self.find(name):
            with self._changing(f"cannot delete the upload of {name}"):
                stored.path.unlink(missing_ok=True)
                _sync(self.path)
            log.info("deleted the upload of %s", name)

    def _file(self, name: str) -> Path:
        require_name(name)
        return self.path / (name + _SUFFIX)

    def _create(self) -> None:
        if self._served and self.path.is_relative_to(self._served):
            raise PermissionError("the folder for uploads is inside the served one")
        for folder in (*reversed(self.path.parents), self.path):
            if not folder.is_dir():
                folder.mkdir(mode=0o700, exist_ok=True)
                _sync(folder.parent)
        self._require_private()

    def _require_private(self) -> None:
        status = self.path.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError("other users can write to the folder for uploads")

    @contextmanager
    def _changing(self, failure: str) -> Iterator[None]:
        """Only the log names the path."""
        try:
            yield
        except OSError as error:
            cause = f"{failure}: {error.strerror or error}"
            log.error("%s (%s)", cause, self.path)
            hint = "the server's --uploads names the folder that keeps them"
            raise Refusal(HTTPStatus.INSUFFICIENT_STORAGE, cause, hint) from None


def read_stored(stored: Stored) -> Body:
    try:
        with stored.path.open("rb") as file:
            header = json.loads(file.readline())
            if header["schema"] != _SCHEMA:
                raise GraphError("another version of jaxgraph stored it")
            return Body(file.read(), header["encoding"])
    except OSError as error:
        raise GraphError(f"cannot read it: {error.strerror}") from None
    except (ValueError, TypeError, KeyError):
        raise GraphError("it is damaged", hint="upload it again, or unload it") from None


def _default_path(served: Path | None, port: int) -> Path:
    """A server is known by its folder, or if it has none, by its port."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    key = hashlib.sha256(bytes(served)).hexdigest()[:16] if served else f"port-{port}"
    return Path(state, "jaxgraph", "uploads", key)


def _sync(folder: Path) -> None:
    """A new name is safe from a power cut only once its folder is written out."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
