"""Serve graphs over HTTP, in the Open Inference Protocol (KServe v2).

Each NAME.json in DIR is a model, with its constants in NAME.npz or NAME.safetensors. So is each
NAME.onnx. In the place of DIR may stand one MODEL.onnx, or hf:OWNER/NAME.
Clients can upload more, which outlast a restart. Nothing is ever written to DIR.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jaxgraph.driver import values
from jaxgraph.driver.environment import size_thread_pool
from jaxgraph.graph import GraphError, onnx_files
from jaxgraph.report.text import counted
from jaxgraph.service.config import TOKEN_VARIABLE, Config

_EXTRA = ("starlette", "uvicorn", "uvloop", "orjson")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="default: no folder")
    parser.add_argument(
        "--uploads",
        type=Path,
        metavar="FOLDER",
        help="where uploads are kept (one for each DIR, in ~/.local/state/jaxgraph/uploads)",
    )

    add = parser.add_argument_group("listening").add_argument
    add("--host", metavar="H", help=f"anything but loopback needs a token ({Config.host})")
    add("--port", type=_within(0, 65535), metavar="P", help=f"0 takes a free one ({Config.port})")
    add(
        "--token-file",
        type=Path,
        metavar="FILE",
        help=f"require this token; or set {TOKEN_VARIABLE}",
    )
    add(
        "--allow-host",
        dest="allowed_hosts",
        action="append",
        metavar="NAME",
        help="another name or address by which clients reach this server",
    )
    add("--access-log", action="store_true", help="log each request")

    add = parser.add_argument_group("compiling").add_argument
    add("--engine", default="cpu", help="cpu, gpu or gpu:N (cpu)")
    add("--kernels", default="auto", choices=("auto", "xla"), help="xla generates none (auto)")
    add("--policy", default="fusion", choices=("fusion", "debug"), help="debug fuses nothing")
    add(
        "--threads", type=_within(1, 1024), metavar="N", help="at most, for each worker (all cores)"
    )
    for name, summary in (("winograd", "allow Winograd kernels"), ("disk-cache", "reuse compiles")):
        add(
            f"--{name}",
            type=_parsed(values.boolean),
            default=True,
            metavar="BOOL",
            help=f"{summary} (true)",
        )
    add(
        "--plugin", action="append", default=[], metavar="FILE", help="load ops and rules from FILE"
    )

    add = parser.add_argument_group("bounds").add_argument
    size: dict[str, Any] = {"type": _within(1, 2**60, values.byte_size), "metavar": "SIZE"}
    add("--max-body", **size, help=f"one request's body ({Config.max_body >> 20}M)")
    add("--max-memory", **size, help="all constants, bodies and tensors (half the free memory)")
    add("--max-cache", **size, help=f"compiled code in one worker ({Config.max_cache >> 20}M)")
    add(
        "--max-queue",
        type=_within(1, 2000),
        metavar="N",
        help=f"requests in progress for one model ({Config.max_queue})",
    )
    add("--workers", type=_within(1, 256), metavar="N", help=f"processes ({Config.workers})")
    add(
        "--timeout",
        dest="timeout_s",
        type=_within(0, 10**6, values.number),
        metavar="SECONDS",
        help=f"for one request; 0 is none ({Config.timeout_s:g})",
    )


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise GraphError(
            f"serve needs {', '.join(missing)}", hint="install them: pip install 'jaxgraph[serve]'"
        )
    from jaxgraph.service.server import serve

    chosen = {field.name: getattr(args, field.name, None) for field in fields(Config)}
    chosen["folder"] = args.folder and onnx_files.locate(str(args.folder))
    chosen["token"] = _token(args.token_file)
    chosen["plugins"] = args.plugin
    chosen["compile_options"] = {
        name: getattr(args, name)
        for name in ("engine", "kernels", "policy", "winograd", "threads", "disk_cache")
    }
    size_thread_pool(args.threads)
    serve(Config(**{name: value for name, value in chosen.items() if value is not None}), _announce)
    return 0


def _announce(url: str, models: int) -> None:
    print(f"Serving {counted(models, 'model')} at {url}", flush=True)


def _token(path: Path | None) -> str:
    """Never from the command line, which other users of the machine can read."""
    if path is None:
        return os.environ.get(TOKEN_VARIABLE, "").strip()
    try:
        token = path.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise GraphError(f"cannot read the token: {error.strerror}", source=str(path)) from None
    except UnicodeError:
        raise GraphError("not UTF-8 text", hint="save it as UTF-8", source=str(path)) from None
    if not token:
        raise GraphError("the token file is empty", source=str(path))
    return token


def _parsed(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def for_argparse(text: str) -> Any:
        try:
            return parse(text)
        except GraphError as error:
            raise argparse.ArgumentTypeError(error.cause) from None

    return for_argparse


def _within(
    low: int, high: int, parse: Callable[[str], float] = values.count
) -> Callable[[str], Any]:
    def bounded(text: str) -> float:
        if not low <= (value := parse(text)) <= high:
            raise GraphError(f"{text!r} is not between {low} and {high}")
        return value

    return _parsed(bounded)
