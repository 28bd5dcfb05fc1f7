"""Every Python and shell block of the README and the docs, run page by page in an empty folder.

A comment on the line before a block changes that: `<!-- file: NAME -->` saves it under that name,
and `<!-- not run: REASON -->` only checks its syntax. The folder starts with a small model.json.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from command import small_layer

import jaxgraph
from jaxgraph import cli
from jaxgraph.ops import OPS
from jaxgraph.reference import REFERENCES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (file|not run): ([^\n]*) -->\n)?```(\w*)\n(.*?)^```", re.M | re.S)
# These make a command quick, and change nothing else.
BRIEF = ["--max-ms-per-prb=10"]
HASTE = dict.fromkeys(["bench", "check", "benchdnn"], (*BRIEF, "--jobs=0"))
HASTE |= dict.fromkeys(["explain", "run"], BRIEF) | {"compare": (), "convert": ()}


def run_shell(code):
    for line in code.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if not words:
            continue
        assert words[0] == "jaxgraph" and words[1] in HASTE, f"mark as `not run`: {line}"
        if not re.search(r"[|&<>$]|--place", " ".join(words)):  # devices need a new process
            assert cli.main([words[1], *HASTE[words[1]], *words[2:]]) == 0, line
        else:
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            subprocess.run(["bash", "-ec", line], env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, request):
    if page.name == "onnx.md":
        pytest.importorskip("onnx_ir")
    if page.name == "torch.md":
        pytest.importorskip("torch")
        pytest.importorskip("onnxscript")

    def forget_new_kinds(known=frozenset(OPS)):
        for kind in OPS.keys() - known:
            del OPS[kind]
            REFERENCES.pop(kind, None)

    request.addfinalizer(forget_new_kinds)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    jaxgraph.save(small_layer(), "model.json")
    namespace = {"__name__": "__main__"}
    for mark, detail, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        assert language, f"a block of {page.name} does not say its language"
        if mark == "file":
            Path(detail).write_text(code, encoding="utf-8")
        elif language == "python":
            compiled = compile(code, page.name, "exec")
            if not mark:
                exec(compiled, namespace)
        elif language == "sh" and mark:
            subprocess.run(["bash", "-n"], input=code, text=True, check=True)
        elif language == "sh":
            run_shell(code)
