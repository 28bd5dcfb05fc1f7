from jaxgraph import Builder
from jaxgraph.passes.folding import fold_constants


def test_what_follows_from_the_given_constants_alone_is_folded():
    b = Builder()
    x, c = b.input("x", [4]), b.constant("c", [4])
    size = abs(c)
    square = size * size
    graph = b.build(x + square, size)

    folding = fold_constants(graph.ops, [c.id])
    assert (folding.folded, folding.live) == (graph.ops[:2], graph.ops[2:])
    assert folding.constants == {c.id, size.id, square.id}
    assert fold_constants(graph.ops, []).live == graph.ops
    assert fold_constants(graph.ops, [c.id], kept_live=graph.outputs).live == graph.ops
