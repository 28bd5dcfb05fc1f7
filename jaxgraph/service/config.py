"""What the operator chooses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VERSION = "1"  # the one version that every model has
TOKEN_VARIABLE = "JAXGRAPH_TOKEN"


@dataclass(frozen=True)
class Config:
    folder: Path | None = None
    uploads: Path | None = None  # None is a folder among the user's state files
    host: str = "127.0.0.1"
    port: int = 8000
    token: str = field(default="", repr=False)
    allowed_hosts: Sequence[str] = ()
    access_log: bool = False
    compile_options: Mapping[str, Any] = field(default_factory=dict)  # as `compile` takes them
    plugins: Sequence[str] = ()
    workers: int = 4
    max_body: int = 512 << 20
    max_memory: int = 0  # 0 is half of what is free at the start
    max_queue: int = 128  # requests in progress for one model
    max_cache: int = 1 << 30  # what compiling may add to one worker
    timeout_s: float = 600.0  # 0 is none
