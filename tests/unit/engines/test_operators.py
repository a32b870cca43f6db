import pytest

from corkage.engines.operators import cost_follows_shape


@pytest.mark.parametrize(
    ("graph", "follows"),
    [
        ("MatMul x,w m; Relu m y", True),
        ("Reshape x,constant y", True),
        ("Shape x s; Concat s,constant c; Reshape x,c y", True),
        ("Slice table,zero,x y", False),
        ("Cast x c; Add c,one a; Expand constant,a y", False),
        ("Loop x y", False),
        ("AnOperatorOfNextYear x y", False),
    ],
)
def test_only_known_operators_whose_shapes_no_value_decides(graph, follows):
    nodes = [(op, reads.split(","), [writes]) for op, reads, writes in map(str.split, graph.split(";"))]
    assert cost_follows_shape(["x"], nodes) is follows
