import json
import math

import compare_peers
import layers
import single_ops

from jaxgraph.graph import serialize


def test_a_race_prints_a_table_and_saves_its_times(tmp_path, capsys):
    serialize.save(layers.ffn(4, 8), graph := tmp_path / "tiny.json")
    saved = tmp_path / "times.json"
    assert compare_peers.main(["--peers=jax.jit", "--rounds=1", f"--json={saved}", str(graph)]) == 0
    times = json.loads(saved.read_text())["tiny"]
    ratio = f"{times['jax.jit'] / times['jaxgraph']:.2f}x"
    assert f"| the fastest peer | {ratio} | {ratio} | {ratio} | 1 |" in capsys.readouterr().out


def test_an_inaccurate_result_does_not_count(monkeypatch, capsys):
    monkeypatch.setattr(compare_peers, "F32_LIMIT", 1e-12)
    assert compare_peers.race("tiny", layers.ffn(4, 8), [], "cpu", 1) == {"jaxgraph": math.inf}
    assert "over the limit" in capsys.readouterr().err


def test_every_single_op_builds():
    for name, build in single_ops.recipes().items():
        (op,) = build().ops
        assert name.startswith(f"{op.kind}-")
